"""Making a running function leave its loops, as `break` would, by the jump that debuggers use.

Python jumps to a line, and of the places where that line starts it takes the one that keeps most of the stack. From
inside a loop, that can be the middle of a statement that spans lines. So each landing is checked.
"""

import ast
import dis
import warnings
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FrameType

from tpumagic.frameworks.common.source import LOOPS


def leave_loop(frame: FrameType, chain: list[ast.AST]) -> bool:
    """`chain` leads from the function to the loop at whose head `frame` is. Only a trace function may call this.

    Leaves as many loops as it can, but never skips the clean-up of a `with` or a `finally`.
    """
    for depth in range(len(chain) - 1, 0, -1):
        parent, node = chain[depth - 1], chain[depth]
        has_clean_up = isinstance(parent, ast.With | ast.AsyncWith) or bool(getattr(parent, "finalbody", None))
        if not has_clean_up and any(isinstance(outer, LOOPS) for outer in chain[:depth]):
            continue
        if target := next(_after(parent, node), None):
            return _go_to(frame, target, chain[:depth])
        if isinstance(parent, ast.With | ast.AsyncWith):  # its line also marks its exit
            before = frame.f_lasti
            return _jump(frame, parent.lineno) and frame.f_lasti > before
    return False  # the function ends with the loop, and has no line of its own for returning


def _after(parent: ast.AST, node: ast.AST) -> Iterator[ast.stmt]:
    """What runs after `node` within `parent`, short of loops, which may train too."""
    body, otherwise, final = (getattr(parent, block, []) for block in ("body", "orelse", "finalbody"))
    paths = [body + otherwise + final] if isinstance(parent, ast.Try) else [body, otherwise]
    for path in paths:
        if node in path:
            yield from (later for later in path[path.index(node) + 1 :] if not isinstance(later, LOOPS))


def _go_to(frame: FrameType, target: ast.stmt, parents: list[ast.AST]) -> bool:
    if _land(frame, target):
        return True
    # Any other statement beside it will do as a stepping stone: once the loops are off the stack, nothing is ambiguous.
    for parent in reversed(parents):
        if any(_land(frame, stone) for stone in getattr(parent, "body", []) if not hasattr(stone, "body")):
            return _land(frame, target)
        if isinstance(parent, ast.With | ast.AsyncWith):
            break
    return False


def _land(frame: FrameType, statement: ast.stmt) -> bool:
    entries = _entries(frame.f_code, statement)
    return bool(entries) and _jump(frame, next(iter(entries.values()))) and frame.f_lasti in entries


def _entries(code: CodeType, statement: ast.stmt) -> dict[int, int]:
    """The offset and line of each first instruction. The compiler may have copied the statement, or dropped it."""
    span = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    starts = [(offset, line) for offset, line in dis.findlinestarts(code) if line]
    return {offset: line for (_, before), (offset, line) in pairwise(starts) if line in span and before not in span}


def _jump(frame: FrameType, line: int) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python 3.12 warns that it sets unbound locals to None
            frame.f_lineno = line  # type: ignore[misc]
    except ValueError:
        return False
    return True
