"""PyTorch's own samples for each op, on a virtual device against the CPU, forward and backward."""

import warnings

import pytest
import torch
from opinfo_samples import results
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = "cuda:1"
SAMPLES_PER_OP = 6
ALWAYS = ("attention", "rms_norm", "softmax", "conv2d", "ctc", "index_put", "resize", "sgn")
SPARSE = ("sparse.", "to_sparse")


class RandomnessSpy(TorchDispatchMode):
    drew = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # Fused attention has the tag, but is not chosen when there is dropout.
        self.drew |= torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        return op(*args, **(kwargs or {}))


def driver_of(sample):
    return sample.kwargs.get("driver", sample.args[-1])


def cases():
    ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    for index, op in enumerate(ops):
        if op.name.startswith("histogram") or "lanczos" in op.full_name:
            continue  # CUDA has no kernel
        if op.full_name.startswith(SPARSE) or op.name.startswith("jiterator"):
            continue
        in_slice = index % 8 == 0 or any(word in op.name for word in ALWAYS)
        yield pytest.param(op, id=op.full_name, marks=() if in_slice else pytest.mark.slow)


@pytest.mark.parametrize("op", list(cases()))
def test_matches_the_cpu(op, record_property):
    warnings.simplefilter("ignore")
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
    checked = []
    for sample in samples:
        if op.name == "linalg.lstsq" and driver_of(sample) != "gels":
            continue  # CUDA has only that driver
        try:
            with RandomnessSpy() as spy:
                results(op, sample, "cpu")
            expected, expected_numbers = results(op, sample, "cpu")
        except (RuntimeError, TypeError):
            continue  # the CPU refuses it too, or has no derivative for it
        got, numbers = results(op, sample, DEVICE)
        assert {str(tensor.device) for tensor in got} <= {DEVICE}
        if spy.drew or "empty" in op.name:
            assert [tensor.dtype for tensor in got] == [tensor.dtype for tensor in expected]
            checked.append("types")
        else:
            # Releases differ on when the CPU takes the fused attention kernel, which rounds apart.
            slack = {"atol": 5e-5, "rtol": 1e-5} if "dot_product_attention" in op.name else {}
            torch.testing.assert_close([t.cpu() for t in got], expected, equal_nan=True, **slack)
            torch.testing.assert_close(numbers, expected_numbers, equal_nan=True)
            checked.append("values")
        if len(checked) == SAMPLES_PER_OP:
            break
    assert checked
    record_property("compared", "values" if "values" in checked else "types")
