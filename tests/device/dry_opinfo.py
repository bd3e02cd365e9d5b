"""Prints the ops of PyTorch's OpInfo whose planned results are not laid out as the CPU's are.

Run it in a dry run that computes no floats. The argument says which share of the ops to take.
"""

import itertools
import json
import sys
import warnings

import torch
from opinfo_samples import results
from torch.testing._internal.common_methods_invocations import op_db

SAMPLES_PER_OP = 4
NOT_ON_DEVICES = ("sparse.", "to_sparse", "jiterator", "histogram", "linalg.lstsq", "tensor_split")


def layouts(op, sample, device):
    outputs, _ = results(op, sample, device)
    return [(one.shape, one.dtype, one.is_contiguous()) for one in outputs]


def difference(op):
    samples = op.sample_inputs_func(op, "cpu", torch.float32, op.supports_autograd)
    for sample in itertools.islice(samples, SAMPLES_PER_OP):
        try:
            expected = layouts(op, sample, "cpu")
        except (RuntimeError, TypeError):
            continue  # the CPU refuses it too
        try:
            got = layouts(op, sample, "cuda")
        except Exception as error:
            return f"raises {error!r}"[:200]
        if [one[:2] for one in got] != [one[:2] for one in expected]:
            return "shapes"
        if got != expected:
            return "strides"
    return None


warnings.simplefilter("ignore")
ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
ops = [op for op in ops if not op.full_name.startswith(NOT_ON_DEVICES)][:: int(sys.argv[1])]
differences = {op.full_name: found for op in ops if (found := difference(op))}
print(json.dumps({"ops": len(ops), "differences": differences}))
