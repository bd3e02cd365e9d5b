"""Programs whose ranks share random numbers on purpose. The mistakes are in corpus/."""

import copy
import json

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from training_toys import clean, copies_differ, sgd, slow, train

import manyrank
from corpus.toys import descend, network, share


@clean
def test_ranks_may_draw_one_batch_and_take_a_slice_each(rank):
    def data(step):
        x = torch.randn(8, 4, device="cuda")
        return (x + 0.1 * torch.randn_like(x)).chunk(2)[rank]

    train(DDP(network()), data)
    assert copies_differ(data(0))


@slow
@clean
def test_ranks_may_share_one_choice_for_the_whole_batch():
    def data(step):
        weight, order = torch.rand((), device="cuda"), torch.randperm(4, device="cuda")
        return share(step).lerp(share(step)[order], weight)

    train(DDP(network()), data)
    assert not copies_differ(torch.rand((), device="cuda"))


@slow
@clean
def test_upcycled_experts_may_start_as_copies():
    dense = network()
    model = nn.ModuleDict({"expert": copy.deepcopy(dense)})
    optimizer = sgd(model)
    tokens = dense(share(0)).detach()
    dist.all_to_all_single(arrived := torch.empty_like(tokens), tokens)
    descend(model["expert"](arrived).square().mean(), optimizer)
    assert copies_differ(model["expert"][0].weight)


def test_equal_dropout_masks_get_only_a_notice(tmp_path):
    def body(rank):
        train(DDP(nn.Sequential(network(), nn.Dropout())))

    manyrank.run(body, 2, fatal="warnings", report=tmp_path / "report.json")
    notices = json.loads((tmp_path / "report.json").read_text())["notices"]
    assert [notice.partition(" at ")[0] for notice in notices] == [
        "data-parallel ranks draw equal dropout masks"
    ]
