"""The user's line of a call that a graph makes later, on one of TensorFlow's threads."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tensorflow.python.util import tf_stack

from manyrank.torch_compat import failures

# Calls a function of no arguments, and returns its result.
Caller = Callable[[Callable[[], Any]], Any]


def from_traced_line() -> Caller:
    """A caller whose frame has the line that is being traced, so that findings cite that line."""
    # This stack has the user's lines in place of those of the code that AutoGraph generates.
    frames = [(frame.filename, frame.lineno) for frame in tf_stack.extract_stack()]
    users = [frame for frame in frames if failures.is_users_file(frame[0])]
    others = [frame for frame in frames if not failures.is_frameworks_file(frame[0])]
    return _caller_at(*(users or others or frames)[-1])


@functools.cache
def _caller_at(file: str, line: int) -> Caller:
    code = (lambda call: call()).__code__
    return FunctionType(code.replace(co_filename=file, co_firstlineno=line), {})
