"""Programs that repeat samples or their order on purpose. The mistakes are in corpus/."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from training_toys import clean, copies_differ, sgd, slow, train, whole

from corpus.toys import descend, network, samples


@pytest.mark.manyrank(4, fatal="warnings")
def test_tensor_parallel_ranks_share_their_samples_and_noise():
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(nn.LayerNorm(4), *network(), nn.Tanh()).cuda()
    parallelize_module(model, mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    torch.manual_seed(own := mesh.get_local_rank("dp"))
    train(
        model, lambda step: whole(2 * step + own) + torch.randn(8, 4, device="cuda"), 3, optimizer
    )
    assert copies_differ(model[0].weight.to_local())


@clean
def test_a_benchmark_may_use_one_constant_batch():
    model, x = DDP(nn.Sequential(network(), nn.Dropout())), torch.randn(8, 4, device="cuda")
    train(model, lambda step: x)
    assert not copies_differ(x)


@slow
@clean
def test_ranks_may_load_one_batch_and_take_a_slice_each(rank):
    model = DDP(network())
    optimizer = sgd(model)
    for (x,) in DataLoader(TensorDataset(samples(0, 32)), 8):
        descend(model(x.cuda()[rank::2]).square().mean(), optimizer)
    assert not copies_differ(x.cuda())


@slow
@clean
def test_validation_may_repeat_its_order_and_a_second_training_may_start_again():
    dataset = TensorDataset(samples(0, 16))
    sampler = DistributedSampler(dataset)
    validation = DataLoader(TensorDataset(samples(0, 16)), 4, sampler=DistributedSampler(dataset))
    results = []
    for _ in range(2):
        model = DDP(network())
        optimizer = sgd(model)
        for (x,) in DataLoader(dataset, 4, sampler=sampler):
            descend(model(x.cuda()).square().mean(), optimizer)
        with torch.no_grad():
            results.append(sum(model(x.cuda()).sum() for (x,) in validation))
    assert torch.equal(*results)


@slow
@clean
@pytest.mark.parametrize("way", ["slice", "mask", "index"])
def test_evaluation_may_leave_the_padded_copy_out(rank, way):
    dataset, total = TensorDataset(torch.arange(7.0)), torch.zeros((), device="cuda")
    loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset, shuffle=False))
    for number, (x,) in enumerate(loader):
        is_real = (torch.arange(2, device="cuda") + 2 * number) * 2 + rank < 7
        y = x.cuda() + 1
        kept = (
            y[: int(is_real.sum())]
            if way == "slice"
            else y * is_real
            if way == "mask"
            else y[is_real]
        )
        total += kept.sum()
    dist.all_reduce(total)
    assert total.item() == 28


class Curriculum(list):
    def set_epoch(self, epoch):
        self.latest = epoch


class CurriculumWithoutEpochs(list):
    def set_epoch(self, epoch):
        pass


def train_on_own_sampler(kind, calls_set_epoch):
    data, model = samples(0, 32), DDP(network())
    sampler, optimizer = kind(data[:, 0].argsort().tolist()[dist.get_rank() :: 2]), sgd(model)
    for epoch in range(2):
        if calls_set_epoch:
            sampler.set_epoch(epoch)
        for x in DataLoader(data, 4, sampler=sampler):
            descend(model(x.cuda()).square().mean(), optimizer)
    return x.cuda()


@slow
@clean
@pytest.mark.parametrize("kind", [Curriculum, CurriculumWithoutEpochs])
def test_a_sampler_that_is_given_each_epoch_may_keep_its_order(kind):
    assert copies_differ(train_on_own_sampler(kind, calls_set_epoch=True))


@slow
@pytest.mark.manyrank(2, fatal="warnings", finds="repeated-data")
def test_a_sampler_that_stores_the_epoch_must_be_given_it():
    train_on_own_sampler(Curriculum, calls_set_epoch=False)


def train_two_models_in_turn(has_loader, calls_set_epoch):
    data, models = samples(0, 16), [DDP(network(seed)) for seed in range(2)]
    sampler, optimizers = DistributedSampler(data), list(map(sgd, models))
    for epoch in range(2):
        if calls_set_epoch:
            sampler.set_epoch(epoch)
        for model, optimizer in zip(models, optimizers, strict=True):
            loader = DataLoader(data, 4, sampler=sampler)
            for x in loader if has_loader else data[list(sampler)].split(4):
                descend(model(x.cuda()).square().mean(), optimizer)
    return x.cuda()


@slow
@clean
@pytest.mark.parametrize("has_loader", [True, False])
def test_an_epoch_may_have_one_pass_for_each_optimizer(has_loader):
    assert copies_differ(train_two_models_in_turn(has_loader, calls_set_epoch=True))


@slow
@pytest.mark.manyrank(2, fatal="warnings", finds="repeated-data")
@pytest.mark.parametrize("has_loader", [True, False])
def test_passes_that_take_turns_still_need_set_epoch(has_loader):
    train_two_models_in_turn(has_loader, calls_set_epoch=False)
