"""An op takes a type here if and only if PyTorch's OpInfo lists it for CUDA.

PyTorch checks those lists on real GPUs, by this rule: some sample of a listed type runs, and some
sample of any other type fails. complex32 is checked only where it is listed. Here a listed type
must not fail for want of a kernel either.
"""

import itertools
import warnings

import pytest
import torch
from torch.testing._internal.common_dtype import all_types_and_complex_and
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

TYPES = all_types_and_complex_and(torch.bool, torch.half, torch.bfloat16)
WIDER = {torch.half: torch.float32, torch.bfloat16: torch.float32, torch.chalf: torch.cfloat}
SAMPLES_OF_A_LISTED_TYPE = 2
NOT_DENSE_OPS = ("sparse.", "to_sparse", "jiterator")
ALWAYS = ("avg_pool3d", "fft.rfft", "histc", "mv", "nansum", "rrelu", "trace", "multi_margin_loss")


def samples(op, dtype, requires_grad=False):
    """Not through op.sample_inputs, which spends most of the time inspecting the stack."""
    return op.sample_inputs_func(op, "cuda", dtype, requires_grad)


def forward(op, sample):
    return op(sample.input, *sample.args, **sample.kwargs)


def backward(op, sample):
    returned = tree_leaves(sample.output_process_fn_grad(forward(op, sample)))
    for output in returned:
        if isinstance(output, torch.Tensor) and output.requires_grad:
            return output.backward(torch.ones_like(output))
    raise LookupError("nothing to differentiate")


def outcomes(op, dtype, run):
    """For each sample, None or its error. As in PyTorch's check, complex ones require gradients."""
    requires_grad = run is backward or (dtype.is_complex and op.supports_autograd)
    try:
        for sample in samples(op, dtype, requires_grad):
            try:
                run(op, sample)
                yield None
            except Exception as error:
                yield error
    except Exception as error:  # making a sample takes ops too
        yield error


def disagreement(op, dtype, run, listed):
    errors = outcomes(op, dtype, run)
    if dtype not in listed:
        first = list(itertools.islice(errors, 1))
        return "runs" if first and not any(itertools.chain(first, errors)) else None
    first = list(itertools.islice(errors, SAMPLES_OF_A_LISTED_TYPE))
    if missing := [error for error in first if isinstance(error, NotImplementedError)]:
        return repr(missing[0])
    return repr(first[0]) if first and all(itertools.chain(first, errors)) else None


def is_checked_on_gpus(op):
    return not any(
        getattr(mark, "test_name", None) == "test_dtypes"
        and mark.device_type in (None, "cuda")
        and mark.active_if
        for mark in op.decorators
    )


def cases(ops):
    for index, op in enumerate(ops):
        in_slice = index % 40 == 0 or op.name.removeprefix("nn.functional.") in ALWAYS
        yield pytest.param(op, id=op.full_name, marks=() if in_slice else pytest.mark.slow)


OPS = [op for op in op_db if is_checked_on_gpus(op) and not op.full_name.startswith(NOT_DENSE_OPS)]


@pytest.mark.parametrize("op", list(cases(OPS)))
def test_it_takes_cudas_types(op):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    listed = op.supported_dtypes("cuda")
    types = set(TYPES) | set(WIDER) & set(listed)
    found = {dtype: disagreement(op, dtype, forward, listed) for dtype in types}
    if op.supports_autograd:
        for dtype in set(WIDER) & set(listed):
            backward_types = op.supported_backward_dtypes("cuda")
            found[dtype, "backward"] = disagreement(op, dtype, backward, backward_types)
    assert {key: what for key, what in found.items() if what} == {}


def only_on_cuda(op):
    return set(WIDER) & set(op.supported_dtypes("cuda")) - set(op.supported_dtypes("cpu"))


def widened_on_cpu(value):
    if isinstance(value, torch.Tensor):
        return value.to("cpu", WIDER.get(value.dtype, value.dtype))
    return WIDER.get(value, value) if isinstance(value, torch.dtype) else value


COMPARABLE = [
    op
    for op in OPS
    if only_on_cuda(op)
    and {WIDER[dtype] for dtype in only_on_cuda(op)} <= set(op.supported_dtypes("cpu"))
    and "rrelu" not in op.name  # it is random
]


@pytest.mark.parametrize("op", list(cases(COMPARABLE)))
def test_a_type_that_the_cpu_lacks_gives_nearly_the_wider_types_values(op):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    compared = 0
    for dtype in only_on_cuda(op):
        for sample in itertools.islice(samples(op, dtype), 3):
            args, kwargs = tree_map(widened_on_cpu, ([sample.input, *sample.args], sample.kwargs))
            got, expected = forward(op, sample), op(*args, **kwargs)
            rounded = tree_map(lambda wide, ours: wide.to(ours.dtype), expected, got)
            torch.testing.assert_close(
                *tree_map(widened_on_cpu, (got, rounded)), rtol=2e-2, atol=1e-1, equal_nan=True
            )
            compared += 1
    assert compared
