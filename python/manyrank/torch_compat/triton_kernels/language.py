"""While a kernel runs, the functions of triton.language compute, where they otherwise compile."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import MethodType, SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice as any_libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

from manyrank.torch_compat.triton_kernels import floats, source
from manyrank.torch_compat.triton_kernels.builder import BUILDER, SEMANTIC

LIBDEVICE = {
    name: source.with_semantic(function)
    for name, function in vars(cuda_libdevice).items()
    if tl.core.is_builtin(function)
}

_lock = threading.Lock()
_launches = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Launches on several threads may overlap. After the last, Triton can compile again."""
    global _launches
    with _lock:
        if not _launches:
            _patch()
        _launches += 1
    try:
        yield
    finally:
        with _lock:
            _launches -= 1
            if not _launches:
                _undo.close()


def _patch() -> None:
    _set(interpreter, "interpreter_builder", BUILDER)
    _set(interpreter, "interpreter_semantic", SEMANTIC)
    # It patches those of the two modules that it finds among a function's globals.
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    _undo.callback(scope.restore)
    # That of Triton 3.6 fails with a recent NumPy.
    _set(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
    for module in (tl, tl.core):
        _set(module, "range", source.counted_range)
        for name in ("reduce", "associative_scan"):
            _set(module, name, functools.partial(_combine, getattr(module, name)))
    for module in (any_libdevice, cuda_libdevice):
        originals = {name: vars(module)[name] for name in LIBDEVICE.keys() & vars(module).keys()}
        _undo.callback(vars(module).update, originals)
        vars(module).update({name: LIBDEVICE[name] for name in originals})
    for kind in (triton.JITFunction, interpreter.InterpretedFunction):
        _set(kind, "__call__", _call)
        _set(kind, "__get__", _bind)


def _set(owner: Any, name: str, value: object) -> None:
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        _undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _call(function: Any, /, *args: Any, **options: Any) -> Any:
    return source.function_of(function)(*args, **options)


def _bind(function: Any, instance: object, owner: type | None = None) -> Any:
    """Methods such as x.sum() are written in Triton."""
    return MethodType(function, instance) if isinstance(instance, tl.core.base_value) else function


def _combine(
    original: Callable[..., Any], input: Any, axis: Any, combine_fn: Any, *args: Any, **options: Any
) -> Any:
    """A reduction or a scan. The parameters have Triton's names, since kernels may use them."""
    axis = getattr(axis, "value", axis)
    inputs = (input,) if isinstance(input, tl.tensor) else tuple(input)
    if axis is not None and axis < 0:
        axis += len(inputs[0].shape)
    if combine_fn.fn.__module__ != tl.standard.__name__:
        combine_fn = SimpleNamespace(fn=source.function_of(combine_fn))
        results = original(inputs, axis, combine_fn, *args, **options)
    else:
        # The interpreter gives Triton's own to NumPy, which would combine a narrow float's bits.
        wide = tuple(one.to(tl.float32) if floats.is_narrow(one.dtype) else one for one in inputs)
        results = original(wide, axis, combine_fn, *args, **options)
        results = tuple(result.to(one.dtype) for result, one in zip(results, inputs, strict=True))
    return results[0] if isinstance(input, tl.tensor) else results
