"""A run with `--steps` is a trial. If it is cut short, the files that it wrote over or deleted are put back.

The saves themselves go ahead, so the cell reads back what it wrote, and a run that ends by itself keeps its files.
"""

import functools
import os
import pkgutil
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tpumagic.adapters import ADAPTERS
from tpumagic.errors import TpumagicError
from tpumagic.probing.imports import after_import
from tpumagic.probing.shield import Shield
from tpumagic.profiler import spares

MOST_NAMED_FILES = 5
_SAVERS = [saver for adapter in ADAPTERS for saver in adapter.savers]
SAVER_MODULES = {saver.function.partition(":")[0] for saver in _SAVERS}
# Before its first step a cell unpacks and clears away data, so only files of these kinds are looked after.
_CHECKPOINTS = {".ckpt", ".eqx", ".h5", ".keras", ".msgpack", ".npz", ".pkl", ".pt", ".pth", ".safetensors"}
_NEVER_PUT_BACK = {".lock", ".log", ".pyc"}  # something may still hold them open, or Python makes them itself

_trial: "Trial | None" = None


class Journal(NamedTuple):
    """All that a child process needs in order to take part in a trial."""

    path: Path
    began_ns: int


class Trial:
    def __init__(self, notes: Shield, journal: Journal | None = None) -> None:
        global _trial
        self.has_trained = False
        self._notes, self._shield = notes, Shield()  # a forked worker undoes the run's patches, but must keep these
        self._shield.notes = notes.notes
        self._process = os.getpid()
        self._waits: list[weakref.WeakMethod[Callable[[], object]]] = []
        self.journal = journal or self._new_journal()
        after_import(self._shield, SAVER_MODULES, self._watch_savers)
        _hear_pythons_file_operations()
        self._outer, _trial = _trial, self

    @staticmethod
    def join(notes: Shield, journal: Journal) -> "Trial":
        """For the rest of a child's life. It is the parent that ends the trial."""
        return _trial or Trial(notes, journal)

    def _new_journal(self) -> Journal:
        began_ns, (handle, name) = time.time_ns(), tempfile.mkstemp(prefix="before-")
        os.close(handle)
        # In a session of its own, as restarting a kernel kills the kernel's whole group.
        self._standby = subprocess.Popen(
            [sys.executable, "-I", "-S", spares.__file__, name], stdin=subprocess.PIPE, start_new_session=True
        )
        return Journal(Path(name), began_ns)

    def wait_for_saves(self) -> None:
        for reference in self._waits:
            if wait := reference():
                self._shield.guard("wait for a checkpoint to be written", wait)()

    def end(self, was_cut_short: bool) -> None:
        global _trial
        try:
            if was_cut_short:
                self.wait_for_saves()
        finally:
            _trial = self._outer
            self._shield.undo()
            with self._standby:
                self._standby.kill()
            changed = spares.settle(self.journal.path, put_back=was_cut_short)
        if changed:
            names = ", ".join(repr(os.path.relpath(path)) for path in changed[:MOST_NAMED_FILES])
            more = f" and {len(changed) - MOST_NAMED_FILES:,} more" * (len(changed) > MOST_NAMED_FILES)
            self._notes.note(
                f"This run was cut short, so what it had written over or deleted was put back: {names}{more}. "
                f"Its own version of each is in the folder {spares.FOLDER!r} beside it."
            )

    def on_file_operation(self, names: Iterable[Any]) -> None:
        has_trained = self.has_trained or os.getpid() != self._process
        if not threading.current_thread().name.startswith("tpumagic-"):  # which may be saving the report
            self._keep(path for path in _paths(names) if has_trained or path.suffix in _CHECKPOINTS)

    def _watch_savers(self, module: str) -> None:
        for saver in _SAVERS:
            if saver.function.startswith(f"{module}:"):
                owner, _, name = saver.function.removeprefix(f"{module}:").rpartition(".")
                wrap = functools.partial(self._wrapped, saver.targets, saver.wait)
                task = f"look after the files that {saver.function} writes"
                if resolved := self._shield.guard(task, pkgutil.resolve_name)(f"{module}:{owner}"):
                    self._shield.wrap(resolved, name, task, wrap)

    def _wrapped(self, targets: Callable[..., Iterable[Any]], wait: str | None, save: Any) -> Callable[..., Any]:
        def saving(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if _trial is self:
                self._keep(_paths(self._shield.guard("tell which file is being saved", targets)(*args, **kwargs) or ()))
                if wait and (reference := weakref.WeakMethod(getattr(args[0], wait))) not in self._waits:
                    self._waits.append(reference)
            return save(*args, **kwargs)

        return saving

    def _keep(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if spares.FOLDER not in path.parts and path.suffix not in _NEVER_PUT_BACK and self._was_there(path):
                try:
                    spares.make_spare(self.journal.path, path)
                except OSError as problem:
                    raise TpumagicError(
                        f"This run with --steps was about to write over {str(path)!r}, and no copy of it could be "
                        f"kept: {problem}. The file is unchanged. Make room beside it, or save under another name."
                    ) from None

    def _was_there(self, path: Path) -> bool:
        try:
            stats = (file.stat() for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())
            return any(
                stat.st_size and min(stat.st_mtime_ns, stat.st_ctime_ns) < self.journal.began_ns for stat in stats
            )
        except OSError:  # the cell's own call is about to say what is wrong
            return False


def _paths(names: Iterable[Any]) -> list[Path]:
    return [Path(os.path.realpath(os.fsdecode(name))) for name in names if isinstance(name, str | bytes | os.PathLike)]


@functools.cache
def _hear_pythons_file_operations() -> None:
    """Python cannot remove an audit hook, so there is one, which does nothing outside a trial."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if trial := _trial:
            # `NamedTemporaryFile` opens its folder with mode "w", and leaves the real name to an opener.
            if event == "open" and arguments[2] & os.O_TRUNC and not os.path.isdir(arguments[0]):
                trial.on_file_operation(arguments[:1])
            elif event in ("os.rename", "os.remove", "shutil.rmtree") and arguments[-1] in (-1, None):  # no `dir_fd`
                trial.on_file_operation(arguments[:2])

    sys.addaudithook(hear)
