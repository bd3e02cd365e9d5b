"""Makes a Python function of a kernel's source, which means what it does to Triton's compiler."""

import ast
import functools
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import triton
import triton.language as tl
from triton.runtime import interpreter

TRITON_FOLDER = os.path.dirname(triton.__file__) + os.sep


def as_jit_function(kernel: Any) -> Any:
    """With TRITON_INTERPRET=1, triton.jit makes objects of another class."""
    return kernel if isinstance(kernel, triton.JITFunction) else _jit_function_of(kernel.fn)


def function_of(kernel: Any) -> Callable[..., Any]:
    """It can be called only inside language.interpreted()."""
    kernel = as_jit_function(kernel)
    code = _compile(kernel.src, kernel.fn.__code__.co_filename, _first_line(kernel))
    function = FunctionType(code, _Globals(kernel), argdefs=kernel.fn.__defaults__)
    function.__kwdefaults__ = kernel.fn.__kwdefaults__
    return function


def is_kernel_frame(frame: FrameType) -> bool:
    """Whether it runs a kernel or a function of one, other than those that Triton brings."""
    is_tritons = frame.f_code.co_filename.startswith(TRITON_FOLDER)
    return isinstance(frame.f_globals, _Globals) and not is_tritons


def with_semantic(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Triton's built-in functions take the object that carries out their operations."""
    return lambda *args, **options: builtin(
        *args, **options | {"_semantic": interpreter.interpreter_semantic}
    )


def counted_range(*bounds: Any, step: Any = None, **hints: Any) -> Any:
    """range() and tl.range(), whose loop variable is a tensor."""
    semantic = interpreter.interpreter_semantic
    given = [semantic.to_tensor(bound) for bound in (*bounds, step) if bound is not None]
    dtype = functools.reduce(semantic.integer_promote_impl, (one.dtype for one in given), tl.int32)
    return (semantic.scalar_constant(index, dtype) for index in range(*given))


_jit_function_of = functools.cache(triton.JITFunction)


def _first_line(kernel: Any) -> int:
    starts = (line.lstrip().startswith("def ") for line in kernel.raw_src)
    return int(kernel.starting_line_number + list(starts).index(True))


@functools.cache
def _compile(text: str, file: str, first_line: int) -> CodeType:
    tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(text)))
    module = compile(ast.increment_lineno(tree, first_line - 1), file, "exec", dont_inherit=True)
    codes = (one for one in module.co_consts if isinstance(one, CodeType))
    return next(code for code in codes if code.co_name == tree.body[0].name)


class _Rewriter(interpreter.ASTTransformer):  # type: ignore[misc]
    """Adds to the interpreter's rewriting what Python would get wrong, or refuse."""

    def visit_Assign(self, node: ast.Assign) -> Any:
        return super().visit_Assign(self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, value) for value in node.values]
        return _call("_manyrank_logic", node, ast.Constant(isinstance(node.op, ast.Or)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_manyrank_not", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        is_read = node.attr == "value" and isinstance(node.ctx, ast.Load)
        return _call("_manyrank_value", node, node.value) if is_read else node


def _call(name: str, place: ast.AST, *args: ast.expr) -> ast.AST:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), list(args), []), place)


def _logic(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` work lane by lane on tensors. Only a constant cuts them short."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) == is_or:
            return value
    combine = tl.tensor.logical_or if is_or else tl.tensor.logical_and
    return functools.reduce(combine, tensors) if tensors else value


def _extreme(of_constants: Callable[..., Any], name: str) -> Callable[..., Any]:
    def extreme(*values: Any, **options: Any) -> Any:
        if not any(isinstance(value, tl.tensor) for value in values):
            return of_constants(*values)
        return functools.reduce(functools.partial(getattr(tl, name), **options), values)

    return extreme


_BUILTINS = {
    "_manyrank_logic": _logic,
    "_manyrank_not": lambda value: value.__not__() if isinstance(value, tl.tensor) else not value,
    # The interpreter passes a constexpr argument as its plain value.
    "_manyrank_value": lambda owner: getattr(owner, "value", owner),
    "max": _extreme(max, "maximum"),
    "min": _extreme(min, "minimum"),
    "range": counted_range,
}


class _Globals(dict[str, Any]):
    """What a kernel's global names mean. Its module is left as it is."""

    def __init__(self, kernel: Any) -> None:
        self._scope = kernel.get_capture_scope()

    def __missing__(self, name: str) -> Any:
        if name in self._scope:
            value = _interpreted(self._scope[name])
        elif name in ("interpreter_semantic", "_InterpreterComparison"):
            value = getattr(interpreter, name)
        else:
            value = _BUILTINS[name]
        return self.setdefault(name, value)


def _interpreted(value: Any) -> Any:
    """After `from triton.language import exp`, a module has the function that compiles."""
    if not isinstance(value, FunctionType | type):
        return value
    if value.__module__.startswith("triton.language"):
        value = getattr(sys.modules.get(value.__module__), value.__name__, value)
    return with_semantic(value) if tl.core.is_builtin(value) else value
