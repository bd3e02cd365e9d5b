"""Every public name of torch.cuda and of ProcessGroupNCCL either works or is refused by name."""

import ast
import contextlib
import functools
import importlib
import inspect
import os
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.filterwarnings("ignore")  # many of the names are deprecated


def on_each_device():
    return [torch.ones(2, device=f"cuda:{index}") for index in range(2)]


# What to pass, by the parameter's name. Any other parameter with no default gets None.
ARGUMENTS = {
    "annotation": lambda: "text",
    "cuda_graph": lambda: torch.cuda.CUDAGraph(),
    "allocator": lambda: torch.cuda.memory._CUDAAllocator(None),
    "code": lambda: 1,
    "data_ptr": lambda: 1,
    "debug_mode": lambda: "default",
    "device": lambda: 0,
    "devices": lambda: [0, 1],
    "fn": lambda: print,
    "fraction": lambda: 1.0,
    "inputs": on_each_device,
    "msg": lambda: "text",
    "new_state": lambda: torch.cuda.get_rng_state(),
    "new_states": lambda: torch.cuda.get_rng_state_all(),
    "obj": lambda: on_each_device()[0],
    "path": lambda: os.devnull,
    "peer_device": lambda: 1,
    "pool": lambda: torch.cuda.MemPool(),
    "res": lambda: 0,
    "seed": lambda: 1,
    "size": lambda: 8,
    "stream": lambda: torch.cuda.current_stream(),
    "tensor": lambda: on_each_device()[0],
    "tensors": on_each_device,
}
# The calls that the parameters' names do not determine.
CALLS = {
    "broadcast": lambda function: function(on_each_device()[0], [0, 1]),
    "scatter": lambda function: function(on_each_device()[0], [0, 1]),
    "reduce_add_coalesced": lambda function: function([[one] for one in on_each_device()]),
    "execute_on_streams": lambda function: function([torch.cuda.Stream()], abs, [1]),
    "make_graphed_callables": lambda function: function(
        torch.sin, (on_each_device()[0].requires_grad_(),)
    ),
}


def public_callables():
    """Whatever a public module exports or defines, under each of its names."""
    walked = pkgutil.walk_packages(torch.cuda.__path__, "torch.cuda.")
    for path in ["torch.cuda", *(one.name for one in walked if "._" not in one.name)]:
        module = importlib.import_module(path)
        for name, value in vars(module).items():
            is_own = str(getattr(value, "__module__", "")).startswith((path, "manyrank"))
            is_public = is_own or name in getattr(module, "__all__", ()) or name.endswith("Tensor")
            if is_public and callable(value) and name[0] != "_" and value is not torch.Tensor:
                yield pytest.param(name, value, id=f"{path}.{name}")


def call(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a class that is written in C
        parameters = []
    needed = [
        one.name
        for one in parameters
        if one.default is one.empty and one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
    ]
    return function(*(ARGUMENTS.get(name, lambda: None)() for name in needed))


def works_or_names(name, attempt):
    """False if it is refused by name. Any other error fails the test."""
    try:
        result = attempt()
        if isinstance(result, contextlib.AbstractContextManager):
            with result:
                pass
    except NotImplementedError as error:
        assert re.match(rf"manyrank cannot run [^:]*\b{name}\b[^:]*: \w", str(error)), error
        return False
    return True


@pytest.mark.parametrize(("name", "function"), list(public_callables()))
def test_a_name_of_torch_cuda(name, function):
    torch.cuda.init()
    attempt = functools.partial(CALLS.get(name, call), function)
    works_or_names(name, attempt)


def test_the_walk_tells_the_three_outcomes_apart():
    names = {one.id for one in public_callables()}
    assert {"torch.cuda.synchronize", "torch.cuda.nvtx.range", "torch.cuda.amp.autocast"} <= names
    assert works_or_names("synchronize", torch.cuda.synchronize)
    assert not works_or_names("current_blas_handle", torch.cuda.current_blas_handle)
    with pytest.raises(AssertionError):
        works_or_names("temperature", torch.cuda.current_blas_handle)
    with pytest.raises(AttributeError):
        works_or_names("anything", lambda: torch._C._cuda_anything())


def declared(stub, *classes):
    """The members that one of torch's stub files gives a class."""
    body = parsed(stub).body
    for name in classes:
        (body,) = (one.body for one in body if isinstance(one, ast.ClassDef) and one.name == name)
    members = [
        one for one in body if isinstance(one, ast.FunctionDef | ast.ClassDef | ast.AnnAssign)
    ]
    names = {one.target.id if isinstance(one, ast.AnnAssign) else one.name for one in members}
    return sorted(name for name in names if not name.startswith("__"))


@functools.cache
def parsed(stub):
    return ast.parse((Path(torch.__file__).parent / "_C" / stub).read_text())


@pytest.mark.parametrize(
    ("real", "make"),
    [
        ("_CudaDeviceProperties", lambda: torch.cuda.get_device_properties(0)),
        ("_CudaStreamBase", lambda: torch.cuda.Stream()),
        ("_CudaEventBase", lambda: torch.cuda.Event()),
    ],
)
def test_the_members_of_torch_cudas_objects(real, make):
    ours = make()
    assert [name for name in declared("__init__.pyi", real) if not hasattr(ours, name)] == []


def test_what_events_and_the_runtime_refuse():
    assert not works_or_names("ipc_handle", torch.cuda.Event().ipc_handle)
    assert not works_or_names("from_ipc_handle", lambda: torch.cuda.Event.from_ipc_handle(0, b""))
    assert not works_or_names("create", lambda: torch.cuda.GreenContext.create(num_sms=8))
    assert not works_or_names("cudaStreamCreate", torch.cuda.cudart().cudaStreamCreate)
    with pytest.raises(torch.cuda.CudaError, match=r"\(2\)"):
        torch.cuda.check_error(2)


def test_switches_that_change_nothing_here_can_be_read_back():
    torch.cuda.tunable.enable(False)
    assert not torch.cuda.tunable.is_enabled()
    assert not works_or_names("enable", torch.cuda.tunable.enable)
    # Without torch.cuda.nccl, this adds up copies.
    assert torch.cuda.comm.reduce_add(on_each_device()).tolist() == [2, 2]


C10D_STUB = "_distributed_c10d.pyi"


def members_of_process_group_nccl():
    """A CUDA build also has the real class, of which the stub declares only a part."""
    real = dir(getattr(torch._C._distributed_c10d, "ProcessGroupNCCL", object))
    names = {*declared(C10D_STUB, "ProcessGroupNCCL"), *declared(C10D_STUB, "Backend"), *real}
    return sorted(name for name in names if not name.startswith("__"))


@pytest.mark.parametrize("name", members_of_process_group_nccl())
def test_a_member_of_process_group_nccl(name):
    backend = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
    # A property may refuse when it is read, so the class says which members there are.
    on_class = works_or_names(name, lambda: getattr(dist.ProcessGroupNCCL, name))
    assert on_class == hasattr(type(backend), name)
    if not on_class:
        assert not works_or_names(name, lambda: getattr(backend, name))
        assert not hasattr(backend, name)


@pytest.mark.parametrize("name", ["allocate_tensor", "shrink", "suspend"])
def test_what_the_base_class_lacks_is_not_blamed_on_nccl(name):
    backend = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
    assert not works_or_names(name, lambda: getattr(backend, name)())


def test_process_group_nccl_agrees_with_torch_cuda_on_the_version():
    version = torch.cuda.nccl.version()
    assert dist.ProcessGroupNCCL.get_build_nccl_version() == version
    assert dist.ProcessGroupNCCL(dist.HashStore(), 0, 1).get_runtime_nccl_version() == version


def test_the_options_of_process_group_nccl():
    options = dist.ProcessGroupNCCL.Options()
    fields = declared(C10D_STUB, "Backend", "Options")
    fields += declared(C10D_STUB, "ProcessGroupNCCL", "Options")
    assert [name for name in fields if not hasattr(options, name)] == []
    fields = declared(C10D_STUB, "ProcessGroupNCCL", "NCCLConfig")
    assert [name for name in fields if not hasattr(options.config, name)] == []
    options.config.max_ctas = 4
    assert options.config.max_ctas == 4 != dist.ProcessGroupNCCL.Options().config.max_ctas
    assert not works_or_names("unsafe_get_ptr", options.config.unsafe_get_ptr)
