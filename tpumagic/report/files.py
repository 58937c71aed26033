"""Reports on disk."""

import json
import os
import tempfile
import uuid
from pathlib import Path

from tpumagic.errors import InvalidValue
from tpumagic.report.model import Report
from tpumagic.report.schema import decode

MAX_FILE_BYTES = 16_000_000

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """The absolute path, with `~` and links followed."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InvalidValue(f"Expected a file's path, such as 'run.json', got {path!r}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def check_writable(path: PathLike) -> Path:
    """Refuses a path that a report could not be saved to. Returns it absolute, so a later chdir cannot move it."""
    target = as_path(path)
    refusal = f"Cannot save a report to {os.fspath(path)!r}"
    if target.suffix.lower() not in (".json", ".html"):
        raise InvalidValue(f"{refusal}: the name must end in .json (to open it again) or .html (a page to share).")
    try:
        if not target.parent.is_dir():
            raise InvalidValue(f"{refusal}: there is no folder {str(target.parent)!r}. Create it or choose another.")
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise InvalidValue(f"{refusal}: it exists and is not a writable file. Choose another path.")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as problem:
        raise InvalidValue(f"{refusal}: {problem.strerror}. Choose another path.") from problem
    return target


def write_atomically(target: Path, text: str) -> None:
    """Readers see the old file or the new one, whenever the process dies."""
    draft = target.with_name(f".tpumagic-{uuid.uuid4().hex}.tmp")
    try:
        try:
            with draft.open("x", encoding="utf-8") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as problem:
        raise InvalidValue(
            f"Cannot save a report to {str(target)!r}: {problem.strerror}. Choose another path."
        ) from problem


def read_report(path: PathLike) -> Report:
    source = as_path(path)
    name = repr(os.fspath(path))
    try:
        if not source.is_file():
            cause = "is not a file" if source.exists() else "does not exist"
            raise InvalidValue(f"{name} {cause}. Give the path of a .json file written by --save.")
        if source.suffix.lower() == ".html":
            raise InvalidValue(f"{name} is a page for a browser. Only reports saved as .json can be opened again.")
        if (size_bytes := source.stat().st_size) > MAX_FILE_BYTES:
            raise InvalidValue(
                f"{name} is too large to be a report: {size_bytes:,} bytes, and the limit is {MAX_FILE_BYTES:,}. "
                "Give a file written by --save."
            )
        content = source.read_bytes()
    except OSError as problem:
        raise InvalidValue(f"Cannot read {name}: {problem.strerror}.") from problem
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as problem:
        cause = f"is not valid JSON ({problem})" if content else "is empty"
        raise InvalidValue(f"{name} {cause}. If it is a report, save or download it again.") from None
    try:
        return decode(data)
    except InvalidValue as problem:
        raise InvalidValue(f"{name} {problem}") from None
