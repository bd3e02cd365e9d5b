"""Which ops raise on the device, where the CPU has other rules. The recording has the answers."""

import copy
import ctypes
import importlib
import os
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn

from manyrank.gpu.probes.common import Op, longs, rand, which_raise


def half(*shape: int) -> Tensor:
    return rand(*shape, dtype=torch.float16)


def bfloat(*shape: int) -> Tensor:
    return rand(*shape, dtype=torch.bfloat16)


def scalar() -> Tensor:
    return rand(3).sum()


def cpu_mask(*shape: int) -> Tensor:
    return torch.ones(*shape, dtype=torch.bool)


def assign(target: Tensor, index: Any, value: Any) -> None:
    target[index] = value


def backward(output: Tensor) -> None:
    output.sum().backward()


def with_numpy(use: Callable[[Any], object]) -> Op:
    return lambda: use(importlib.import_module("numpy"))


def autocast(op: Op, dtype: torch.dtype = torch.float16) -> Op:
    def run() -> None:
        with torch.autocast("cuda", dtype=dtype):
            op()

    return run


def deterministic(op: Op) -> Op:
    def run() -> None:
        torch.use_deterministic_algorithms(True)
        try:
            op()
        finally:
            torch.use_deterministic_algorithms(False)

    return run


def two_steps(make: Callable[..., torch.optim.Optimizer], **options: Any) -> Op:
    def run() -> None:
        weight = nn.Parameter(rand(3))
        weight.grad = rand(3)
        optimizer = make([weight], lr=0.1, **options)
        optimizer.step()
        optimizer.step()

    return run


def attend(query: Tensor, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(query, query, query, **options)


def flash(query: Tensor, **options: Any) -> None:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        attend(query, **options)


def flex_attention() -> None:
    from torch.nn.attention import flex_attention

    query = rand(1, 1, 16, 16)
    flex_attention.flex_attention(query, query, query)


def after_convolution(norm: nn.Module) -> None:
    backward(nn.Sequential(nn.Conv2d(1, 2, 1), norm).cuda()(rand(2, 1, 2, 2)))


def packed_lstm() -> None:
    packed = rnn.pack_padded_sequence(rand(3, 2, 2), [2, 3], enforce_sorted=False)
    backward(rnn.pad_packed_sequence(nn.LSTM(2, 2).cuda()(packed)[0])[0])


def scaled_mm() -> None:
    left, right = (rand(16, 16, dtype=torch.float8_e4m3fn) for _ in range(2))
    torch._scaled_mm(left, right.t(), rand(1)[0], rand(1)[0], out_dtype=torch.bfloat16)


def read_through_pointer() -> None:
    """The kernel does the reading, so an address that the host lacks is an error and no crash."""
    tensor, (reader, writer) = rand(3), os.pipe()
    try:
        os.write(writer, (ctypes.c_char * 4).from_address(tensor.data_ptr()))
    finally:
        os.close(reader)
        os.close(writer)


def time_untimed_events() -> None:
    start, end = torch.cuda.Event(), torch.cuda.Event()
    start.record()
    end.record()
    start.elapsed_time(end)


def register_host_memory() -> None:
    tensor, runtime = torch.ones(4), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    runtime.cudaHostUnregister(tensor.data_ptr())


def enter(context: Any) -> None:
    with context:
        pass


def allow_tf32() -> None:
    try:
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.set_float32_matmul_precision("high")
    finally:
        torch.set_float32_matmul_precision("highest")


def default_tensor_type() -> None:
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    torch.set_default_tensor_type("torch.FloatTensor")


def allocator_settings() -> None:
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    torch.cuda.memory._set_allocator_settings("expandable_segments:False")


HOST_ACCESS: dict[str, Op] = {
    "Tensor.numpy": with_numpy(lambda numpy: rand(3).numpy()),
    "numpy.asarray": with_numpy(lambda numpy: numpy.asarray(rand(3))),
    "numpy.mean of a list": with_numpy(lambda numpy: numpy.mean([rand(1), rand(1)])),
    "numpy.from_dlpack": with_numpy(lambda numpy: numpy.from_dlpack(rand(3))),
    "reading data_ptr on the host": read_through_pointer,
    "apply_": lambda: rand(3).apply_(lambda value: value),
    "pin_memory of a device tensor": lambda: rand(3).pin_memory(),
    "share_memory_": lambda: rand(2).share_memory_(),
    "FloatTensor of a device tensor": lambda: torch.FloatTensor(rand(3)),
    "tensor of device scalars": lambda: torch.tensor([scalar(), scalar()]),
    "arange to a device scalar": lambda: torch.arange(longs(3)[0]),
    "from_dlpack": lambda: torch.from_dlpack(rand(3)),
    "__cuda_array_interface__": lambda: rand(3).__cuda_array_interface__,
    "deepcopy": lambda: copy.deepcopy(rand(3)),
    "pickle": lambda: pickle.loads(pickle.dumps(rand(3))),
}

MIXED_DEVICES: dict[str, Op] = {
    "add a CPU tensor": lambda: rand(3) + torch.ones(3),
    "multiply by a CPU scalar": lambda: rand(3) * torch.tensor(2.0),
    "add_ a device scalar to a CPU scalar": lambda: torch.tensor(0.0).add_(scalar()),
    "fill_ a CPU tensor with a device scalar": lambda: torch.ones(3).fill_(scalar()),
    "cat with a CPU tensor": lambda: torch.cat([rand(3), torch.ones(3)]),
    "stack with a CPU scalar": lambda: torch.stack([scalar(), torch.tensor(1.0)]),
    "cpu[device index]": lambda: torch.ones(3)[longs(0, 1)],
    "cpu[device mask]": lambda: torch.ones(3)[rand(3) > 0],
    "cpu[device scalar]": lambda: torch.ones(3)[longs(0)[0]],
    "cpu[device index] = number": lambda: assign(torch.ones(3), longs(0, 1), 2.0),
    "cpu[0] = device scalar": lambda: assign(torch.ones(3), 0, scalar()),
    "device[CPU index]": lambda: rand(3)[torch.tensor([0])],
    "device[CPU mask] = number": lambda: assign(rand(3), cpu_mask(3), 1.0),
    "device[index] = CPU tensor": lambda: assign(rand(3), longs(0, 1), torch.ones(2)),
    "device[:] = CPU tensor": lambda: assign(rand(3), slice(None), torch.ones(3)),
    "index_select by a CPU index": lambda: rand(3).index_select(0, torch.tensor([0])),
    "index_select by a CPU scalar": lambda: rand(3).index_select(0, torch.tensor(0)),
    "gather by a CPU index": lambda: rand(3).gather(0, torch.tensor([0])),
    "masked_fill by a CPU mask": lambda: rand(3).masked_fill(cpu_mask(3), 0),
    "masked_fill with a CPU scalar": lambda: rand(3).masked_fill(rand(3) > 0, torch.tensor(1.0)),
    "where by a CPU mask": lambda: torch.where(cpu_mask(3), rand(3), rand(3)),
    "searchsorted in a CPU tensor": lambda: torch.searchsorted(torch.ones(3), rand(2)),
    "repeat_interleave by CPU counts": lambda: rand(2).repeat_interleave(torch.tensor([1, 2])),
    "tensor_split by device indices": lambda: rand(4).tensor_split(longs(1, 2)),
    "a CPU gradient for a parameter": lambda: setattr(nn.Parameter(rand(3)), "grad", torch.ones(3)),
    "Embedding of a CPU index": lambda: nn.Embedding(3, 2).cuda()(torch.tensor([0])),
    "Embedding left on the CPU": lambda: nn.Embedding(3, 2)(longs(0)),
    "Linear left on the CPU": lambda: nn.Linear(3, 3)(rand(2, 3)),
    "Conv2d left on the CPU": lambda: nn.Conv2d(1, 1, 1)(rand(1, 1, 2, 2)),
    "BatchNorm1d left on the CPU": lambda: nn.BatchNorm1d(3)(rand(2, 3)),
    "LayerNorm left on the CPU": lambda: nn.LayerNorm(3)(rand(2, 3)),
    "LSTM with a CPU state": lambda: nn.LSTM(2, 2).cuda()(
        rand(1, 1, 2), (torch.zeros(1, 1, 2), torch.zeros(1, 1, 2))
    ),
    "cross_entropy with CPU weights": lambda: F.cross_entropy(
        rand(2, 3), longs(0, 1), weight=torch.ones(3)
    ),
    "cross_entropy with a CPU scalar target": lambda: F.cross_entropy(rand(3), torch.tensor(1)),
    "ctc_loss with CPU targets": lambda: F.ctc_loss(
        rand(5, 1, 3).log_softmax(2), torch.tensor([[1, 2]]), torch.tensor([5]), torch.tensor([2])
    ),
    "attention with a CPU mask": lambda: attend(rand(1, 1, 2, 8), attn_mask=cpu_mask(2, 2)),
    "pack_padded_sequence with device lengths": lambda: rnn.pack_padded_sequence(
        rand(2, 1, 2), longs(2)
    ),
}

GENERATORS: dict[str, Op] = {
    "randn with a CPU generator": lambda: torch.randn(
        3, device="cuda", generator=torch.Generator()
    ),
    "CPU randn with a device generator": lambda: torch.randn(3, generator=torch.Generator("cuda")),
    "randperm with a CPU generator": lambda: torch.randperm(
        3, device="cuda", generator=torch.Generator()
    ),
    "multinomial with a CPU generator": lambda: torch.multinomial(
        rand(3), 1, generator=torch.Generator()
    ),
    "set_rng_state of a device tensor": lambda: torch.set_rng_state(torch.get_rng_state().cuda()),
    "cuda.set_rng_state of a device tensor": lambda: torch.cuda.set_rng_state(
        torch.cuda.get_rng_state().cuda()
    ),
    "fork_rng": lambda: enter(torch.random.fork_rng()),
}

INTEGERS: dict[str, Op] = {
    "mm of int64": lambda: longs(1, 2).view(1, 2) @ longs(1, 2).view(2, 1),
    "mv of int64": lambda: torch.mv(longs(1, 2).view(1, 2), longs(1, 2)),
    "vdot of int64": lambda: torch.vdot(longs(1, 2), longs(1, 2)),
    "addbmm of int64": lambda: torch.addbmm(
        longs(1).view(1, 1), longs(1).view(1, 1, 1), longs(1).view(1, 1, 1)
    ),
    "conv2d of int64": lambda: F.conv2d(longs(1).view(1, 1, 1, 1), longs(1).view(1, 1, 1, 1)),
    "max_pool2d of int64": lambda: F.max_pool2d(longs(1, 2, 3, 4).view(1, 1, 2, 2), 2),
    "avg_pool2d of int64": lambda: F.avg_pool2d(longs(1, 2, 3, 4).view(1, 1, 2, 2), 2),
    "histc of int64": lambda: torch.histc(longs(1, 2, 3), 3, 0, 3),
    "bilinear interpolate of uint8": lambda: F.interpolate(
        rand(1, 3, 2, 2, dtype=torch.uint8), scale_factor=2, mode="bilinear"
    ),
    "cross_entropy with uint8 targets": lambda: F.cross_entropy(rand(2, 3), longs(0, 1).byte()),
    "trace of bool": lambda: (rand(2, 2) > 0).trace(),
    "_int_mm": lambda: torch._int_mm(*(rand(32, 32, dtype=torch.int8) for _ in range(2))),
}

NARROW_FLOATS: dict[str, Op] = {
    "float32 LayerNorm of float16": lambda: nn.LayerNorm(3).cuda()(half(2, 3)),
    "float32 LayerNorm of bfloat16": lambda: nn.LayerNorm(3).cuda()(bfloat(2, 3)),
    "float32 GroupNorm of bfloat16": lambda: nn.GroupNorm(1, 3).cuda()(bfloat(2, 3, 2)),
    "rfft of float16": lambda: torch.fft.rfft(half(8)),
    "avg_pool3d of float16": lambda: F.avg_pool3d(half(1, 1, 2, 2, 2), 2),
    "avg_pool3d of bfloat16": lambda: F.avg_pool3d(bfloat(1, 1, 2, 2, 2), 2),
    "antialiased bicubic of float16": lambda: F.interpolate(
        half(1, 1, 4, 4), size=2, mode="bicubic", antialias=True
    ),
    "antialiased bilinear of bfloat16": lambda: F.interpolate(
        bfloat(1, 1, 4, 4), size=2, mode="bilinear", antialias=True
    ),
    "nearest 3D of bfloat16": lambda: F.interpolate(bfloat(1, 1, 2, 2, 2), scale_factor=2),
    "grid_sample of float16": lambda: F.grid_sample(half(1, 1, 2, 2), half(1, 2, 2, 2)),
    "multi_margin_loss of float16": lambda: F.multi_margin_loss(half(2, 3), longs(0, 1)),
    "rrelu of float16": lambda: F.rrelu(half(3), training=True),
    "softmax of float16 to float32": lambda: F.softmax(half(3), 0, dtype=torch.float32),
    "log_softmax of float16 to float32": lambda: backward(
        F.log_softmax(half(3).requires_grad_(), 0, dtype=torch.float32)
    ),
    "cumsum of float16": lambda: half(3).cumsum(0),
    "multiply complex32": lambda: rand(3, dtype=torch.chalf) * 2,
    "abs of complex32": lambda: torch.view_as_complex(half(3, 2)).abs(),
    "reflection pad of float16": lambda: F.pad(half(1, 1, 4, 4), (1, 1, 1, 1), "reflect"),
    "trace of float16": lambda: half(2, 2).trace(),
    "trace of bfloat16": lambda: bfloat(2, 2).trace(),
    "cross of float16": lambda: torch.linalg.cross(half(3), half(3)),
    "max_unpool2d of float16": lambda: F.max_unpool2d(
        *F.max_pool2d(half(1, 1, 2, 2), 2, return_indices=True), 2
    ),
    "gamma of bfloat16": lambda: torch._standard_gamma(bfloat(3)),
    "dirichlet of float16": lambda: torch._sample_dirichlet(half(3)),
    "matrix_exp of bfloat16": lambda: torch.matrix_exp(bfloat(2, 2)),
    "mm with out_dtype": lambda: torch.mm(bfloat(2, 2), bfloat(2, 2), out_dtype=torch.float32),
    "_scaled_mm": scaled_mm,
    "_grouped_mm": lambda: torch._grouped_mm(
        bfloat(16, 16), bfloat(2, 16, 16).transpose(1, 2), offs=longs(8, 16).int()
    ),
}

UNDER_AUTOCAST: dict[str, Op] = {
    "binary_cross_entropy": lambda: F.binary_cross_entropy(rand(3), rand(3)),
    "avg_pool3d": lambda: F.avg_pool3d(nn.Conv3d(1, 1, 1).cuda()(rand(1, 1, 2, 2, 2)), 2),
    "softmax": lambda: backward(F.softmax(nn.Linear(3, 3).cuda()(rand(2, 3)), -1)),
    "LSTM": lambda: backward(nn.LSTM(2, 2).cuda()(rand(3, 1, 2))[0]),
    "GRU": lambda: backward(nn.GRU(2, 2).cuda()(rand(3, 1, 2))[0]),
    "LSTMCell": lambda: backward(nn.LSTMCell(2, 2).cuda()(rand(1, 2))[0]),
    "BatchNorm2d": lambda: after_convolution(nn.BatchNorm2d(2)),
    "InstanceNorm2d": lambda: after_convolution(nn.InstanceNorm2d(2, affine=True)),
}

WHEN_DETERMINISTIC: dict[str, Op] = {
    "adaptive_avg_pool2d": lambda: backward(
        F.adaptive_avg_pool2d(rand(1, 1, 5, 5).requires_grad_(), 2)
    ),
    "2D cross_entropy": lambda: F.cross_entropy(rand(1, 3, 2, 2), longs(0, 0, 0, 0).view(1, 2, 2)),
    "grid_sample": lambda: backward(
        F.grid_sample(rand(1, 1, 2, 2).requires_grad_(), rand(1, 2, 2, 2))
    ),
    "histc": lambda: torch.histc(rand(4)),
}

KERNELS: dict[str, Op] = {
    "histogram": lambda: torch.histogram(rand(9), 3),
    "histogramdd": lambda: torch.histogramdd(rand(9, 2), [2, 2]),
    "lstsq by gelsd": lambda: torch.linalg.lstsq(rand(3, 2), rand(3, 1), driver="gelsd"),
    "sum under bfloat16 autocast": autocast(scalar, torch.bfloat16),
    "RMSNorm": lambda: backward(nn.RMSNorm(3).cuda()(rand(2, 3))),
    "weight_norm": lambda: backward(
        nn.utils.parametrizations.weight_norm(nn.Linear(3, 3).cuda())(rand(2, 3))
    ),
    "ctc_loss": lambda: backward(
        F.ctc_loss(rand(5, 1, 3).requires_grad_().log_softmax(2), longs(1, 2).view(1, 2), [5], [2])
    ),
    "packed LSTM": packed_lstm,
    "EmbeddingBag": lambda: backward(nn.EmbeddingBag(3, 2).cuda()(longs(0, 1), longs(0))),
    "sparse Embedding": lambda: backward(nn.Embedding(3, 2, sparse=True).cuda()(longs(0))),
    "dropout": lambda: backward(F.dropout(rand(3).requires_grad_())),
    "fused AdamW": two_steps(torch.optim.AdamW, fused=True),
    "capturable Adam": two_steps(torch.optim.Adam, capturable=True),
    "fused SGD": two_steps(torch.optim.SGD, fused=True, momentum=0.9),
    "Adafactor": two_steps(torch.optim.Adafactor),
    "NAdam": two_steps(torch.optim.NAdam),
    "flash attention of float32": lambda: flash(rand(1, 1, 2, 8)),
    "flash attention with a mask": lambda: flash(half(1, 1, 2, 8), attn_mask=cpu_mask(2, 2).cuda()),
    "grouped attention with dropout": lambda: F.scaled_dot_product_attention(
        rand(1, 4, 2, 8), rand(1, 2, 2, 8), rand(1, 2, 2, 8), enable_gqa=True, dropout_p=0.1
    ),
    "flex_attention": flex_attention,
    "jit.trace": lambda: torch.jit.trace(nn.Linear(3, 3).cuda(), rand(2, 3))(rand(2, 3)),
    "vmap": lambda: torch.vmap(torch.dot)(rand(2, 3), rand(2, 3)),
}

# They come last, since some change settings of the process.
RUNTIME: dict[str, Op] = {
    "a tensor on a second device": lambda: torch.ones(1, device="cuda:1"),
    "set_device to a missing one": lambda: torch.cuda.set_device(5),
    "elapsed_time without timing": time_untimed_events,
    "Stream.priority_range": lambda: torch.cuda.Stream.priority_range(),
    "clock_rate": lambda: torch.cuda.get_device_properties(0).clock_rate,
    "shared_memory_per_block_optin": lambda: (
        torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    ),
    "memory_summary": lambda: torch.cuda.memory_summary(),
    "list_gpu_processes": lambda: torch.cuda.list_gpu_processes(),
    "is_bf16_supported": lambda: torch.cuda.is_bf16_supported(),
    "cudnn.version": lambda: torch.backends.cudnn.version(),
    "nccl.version": lambda: torch.cuda.nccl.version(),
    "version.cuda is text": lambda: torch.version.cuda.split("."),
    "type by name": lambda: torch.ones(2).type("torch.cuda.FloatTensor"),
    "Tensor.new": lambda: rand(2).new(3),
    "device as a context": lambda: enter(torch.device("cuda")),
    "cudaHostRegister": register_host_memory,
    "allow_tf32": allow_tf32,
    "set_default_tensor_type": default_tensor_type,
    "allocator settings": allocator_settings,
}

PROBES = which_raise(
    HOST_ACCESS
    | MIXED_DEVICES
    | GENERATORS
    | INTEGERS
    | NARROW_FLOATS
    | {f"{name} under autocast": autocast(op) for name, op in UNDER_AUTOCAST.items()}
    | {f"deterministic {name}": deterministic(op) for name, op in WHEN_DETERMINISTIC.items()}
    | KERNELS
    | RUNTIME
)
