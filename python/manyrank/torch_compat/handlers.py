"""Whether a program is ready for a wait to fail: in Gloo, on a store, or for an NCCL call.

Such a wait raises an error when its timeout passes or its peer is gone. A program that catches the
error and goes on does not hang.
"""

import ast
import functools
import linecache
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from manyrank.torch_compat import failures

# The classes that those errors belong to.
CATCHING = {"BaseException", "Exception", "RuntimeError"}
CATCHING |= {f"Dist{kind}Error" for kind in ("", "Backend", "Network", "Store")}
CATCHING_CONTEXTS = {"suppress", "raises", "assertRaises", "assertRaisesRegex"}
EXITS = {"exit", "_exit"}


def may_catch() -> bool:
    """For an error that is raised here. In doubt, it may."""
    if threading.current_thread() is not threading.main_thread():
        return True  # the error would end only this thread
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        has_handlers = getattr(code, "co_exceptiontable", True)
        if has_handlers and _is_guarded(code.co_filename, frame.f_lineno):
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=4096)
def _is_guarded(file: str, line: int) -> bool:
    if failures.is_frameworks_file(file):
        return False
    guarded = _guarded_lines(file)
    return guarded is None or any(line in lines for lines in guarded)


@functools.lru_cache(maxsize=256)
def _guarded_lines(file: str) -> list[range] | None:
    """None if the file cannot be read."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None
    if not tree.body:
        return None
    return [range(body[0].lineno, (body[-1].end_lineno or 0) + 1) for body in _guarded_bodies(tree)]


def _guarded_bodies(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and any(map(_goes_on, node.handlers)):
            yield node.body
        if isinstance(node, ast.With) and any(
            _names_in(item) & CATCHING_CONTEXTS for item in node.items
        ):
            yield node.body


def _goes_on(handler: ast.ExceptHandler) -> bool:
    if handler.type is not None and not _names_in(handler.type) & CATCHING:
        return False
    last = handler.body[-1]
    ends = isinstance(last, ast.Raise) or (isinstance(last, ast.Expr) and _is_failure(last.value))
    # A retry loop gives up only after it has gone round several times.
    jumps = (ast.Continue, ast.Break, ast.Return)
    return not ends or any(isinstance(node, jumps) for node in ast.walk(handler))


def _is_failure(call: ast.expr) -> bool:
    """Whether this is a call like sys.exit(1) or sys.exit(ERROR_STATUS)."""
    if not isinstance(call, ast.Call) or not _names_in(call.func) & EXITS:
        return False
    if any("ERROR" in name for status in call.args for name in _names_in(status)):
        return True
    return any(isinstance(status, ast.Constant) and bool(status.value) for status in call.args)


def _names_in(tree: ast.AST) -> set[str]:
    return {getattr(node, "id", "") or getattr(node, "attr", "") for node in ast.walk(tree)}
