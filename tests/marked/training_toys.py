"""What the tests of the checks of training share."""

import pytest
import torch
import torch.distributed as dist

from corpus.toys import descend, samples, share

clean = pytest.mark.manyrank(2, fatal="warnings")
slow = pytest.mark.slow


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, data=share, steps=3, optimizer=None):
    optimizer = optimizer or sgd(model)
    for step in range(steps):
        descend(model(data(step)).square().mean(), optimizer)
    return optimizer


def whole(step):
    return samples(step).cuda()


def copies_differ(tensor):
    copies = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, tensor.detach())
    return not torch.equal(copies[0], copies[-1])
