"""Tells an import that a program cannot do without from a probe for an optional package."""

import ast
import importlib.util
import linecache
import sys
import traceback
from types import FrameType

IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")


def is_required() -> bool:
    """Whether nothing guards the import under way. A finder's find_spec must be the caller."""
    frames = [
        frame
        for frame, _ in traceback.walk_stack(sys._getframe(2))
        if not frame.f_code.co_filename.startswith("<frozen importlib._bootstrap")
        and frame.f_code is not importlib.import_module.__code__
    ]
    if not frames or frames[0].f_code is importlib.util.find_spec.__code__:
        return False
    return not _guards_own_import(frames[0]) and not any(map(_guards_callee, frames[1:]))


def _guards_own_import(frame: FrameType) -> bool:
    if blocks := _blocks_around(frame):
        return _has_guard(blocks, frame.f_lineno)
    # Without the source, as under `python -c`, any `try` or `with` in the code counts.
    return bool(getattr(frame.f_code, "co_exceptiontable", True))


def _guards_callee(frame: FrameType) -> bool:
    """Around a call, which may be that of main(), only a handler that names the error counts."""
    if frame.f_code.co_filename.startswith("<frozen "):
        return False
    blocks = _blocks_around(frame)
    if any(isinstance(block, ast.Import | ast.ImportFrom) for block in blocks):
        return _has_guard(blocks, frame.f_lineno)
    return any(
        isinstance(node, ast.Name) and node.id in IMPORT_ERRORS
        for handler in _fallbacks(blocks, frame.f_lineno)
        if handler.type is not None
        for node in ast.walk(handler.type)
    )


def _has_guard(blocks: list[ast.stmt], line: int) -> bool:
    return any(isinstance(block, ast.With) for block in blocks) or bool(_fallbacks(blocks, line))


def _fallbacks(blocks: list[ast.stmt], line: int) -> list[ast.ExceptHandler]:
    """The handlers for the line, but for those that end by raising, as pytest's collector does."""
    return [
        handler
        for block in blocks
        if isinstance(block, ast.Try) and line <= (block.body[-1].end_lineno or 0)
        for handler in block.handlers
        if not isinstance(handler.body[-1], ast.Raise)
    ]


def _blocks_around(frame: FrameType) -> list[ast.stmt]:
    """The statement that the frame is at, and all that hold it. Empty without the source."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # the file has changed
        return []
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
    ]
