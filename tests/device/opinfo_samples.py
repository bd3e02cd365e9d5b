"""Runs a sample of PyTorch's OpInfo on a device, forward and backward."""

import torch
from torch.utils._pytree import tree_leaves, tree_map


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def results(op, sample, device):
    """The op's tensors, followed by the gradients, and its plain numbers."""

    def move(value):
        if isinstance(value, torch.Tensor):
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value

    args, kwargs = tree_map(move, ([sample.input, *sample.args], sample.kwargs))
    if op.name == "tensor_split":  # its indices must stay on the CPU
        args[1] = sample.args[0]
    returned = op(*args, **kwargs)
    outputs = tensors_in(returned)
    inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
    losses = [output.abs().sum() for output in outputs if output.requires_grad]
    if losses:
        outputs += tensors_in(torch.autograd.grad(sum(losses), inputs, allow_unused=True))
    return outputs, [leaf for leaf in tree_leaves(returned) if isinstance(leaf, int | float)]
