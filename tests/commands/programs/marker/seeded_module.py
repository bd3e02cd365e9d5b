"""A seed at the top level counts for this module's tests, and only for its own generator."""

import random

import pytest
import torch
import torch.distributed as dist

random.seed(5)


@pytest.mark.manyrank(2)
def test_passed_seed_of_the_top_level():
    dist.all_gather_object(drawn := [None, None], (random.random(), torch.rand(1).item()))
    assert drawn[0][0] == drawn[1][0] and drawn[0][1] != drawn[1][1]
