"""Programs whose copies differ on purpose. The mistakes are in corpus/."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from training_toys import clean, copies_differ, sgd, slow, train, whole

from corpus.toys import descend, network, share


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.data, dist.ReduceOp.AVG)


@clean
def test_batch_norm_keeps_local_statistics():
    model = DDP(nn.Sequential(network(), nn.BatchNorm1d(4)).cuda())
    train(model)
    assert copies_differ(model.module[1].running_mean)


@clean
@pytest.mark.parametrize("period", [pytest.param(1, marks=slow), 2, pytest.param(5, marks=slow)])
def test_local_sgd_by_hand(period):
    model = network()
    optimizer = sgd(model)
    for step in range(1, 6):
        descend(model(share(step)).square().mean(), optimizer)
        if step % period == 0:
            average(model)
    assert copies_differ(model[0].weight) == (period == 2)


@slow
@clean
def test_pytorchs_local_sgd():
    model = DDP(network())
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 1)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model, optimizer=PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(8, 1)))
    assert copies_differ(model.module[0].weight)


@slow
@clean
def test_elastic_averaging_never_makes_the_copies_equal():
    model = network()
    optimizer = sgd(model)
    for step in range(3):
        descend(model(share(step)).square().mean(), optimizer)
        for parameter in model.parameters():
            dist.all_reduce(mean := parameter.detach().clone(), dist.ReduceOp.AVG)
            parameter.data.lerp_(mean, 0.5)
    assert copies_differ(model[0].weight)


@clean
def test_columns_that_are_split_by_hand_may_start_equal(rank):
    model = network()
    optimizer = sgd(model)
    for step in range(3):
        parts = [torch.empty(8, 4, device="cuda") for _ in range(2)]
        dist.all_gather(parts, (own := model(whole(step))).detach())
        parts[rank] = own
        y = torch.cat(parts, 1)
        descend(F.cross_entropy(y, torch.arange(8, device="cuda")), optimizer)
    assert copies_differ(model[2].weight)


@clean
def test_the_stages_of_a_pipeline_may_start_equal(rank):
    model = nn.Sequential(network(), nn.LayerNorm(4)).cuda()
    optimizer = sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        if rank == 0:
            dist.send((y := model(whole(step))).detach(), 1)
            dist.recv(gradient := torch.empty_like(y), 1)
            y.backward(gradient)
        else:
            dist.recv(x := torch.empty(8, 4, device="cuda"), 0)
            (model(x.requires_grad_()) - 1).pow(4).mean().backward()
            dist.send(x.grad, 0)
        optimizer.step()
    assert copies_differ(model[1].weight)


@slow
@clean
def test_ddp_may_be_told_to_leave_a_layer_to_each_rank():
    model = network()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
    train(DDP(model))
    assert copies_differ(model[2].weight)


@slow
@clean
def test_each_rank_may_try_its_own_learning_rate(rank):
    model = network()
    train(model, whole, optimizer=torch.optim.SGD(model.parameters(), lr=0.1 + rank))
    assert copies_differ(model[0].weight)


@slow
@clean
def test_one_rank_may_load_other_weights_after_training(rank):
    model = DDP(network())
    optimizer = train(model)
    if rank == 0:
        model.module.load_state_dict(network(seed=1).state_dict())
        model.module(whole(0))
    assert copies_differ(optimizer.param_groups[0]["params"][0])


@slow
@clean
def test_ranks_may_take_different_numbers_of_steps_under_join(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            train(model, steps=2 + rank, optimizer=optimizer)
    assert not copies_differ(model.module[0].weight)


@slow
@clean
def test_zero_gives_each_rank_its_own_optimizer_state():
    model = DDP(network())
    train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
    assert not copies_differ(model.module[0].weight)


@slow
@clean
def test_ranks_may_accumulate_different_numbers_of_batches(rank):
    model = DDP(network())
    optimizer = sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        for extra in range(rank):
            with model.no_sync():
                model(share(9 + extra)).square().mean().backward()
        model(share(step)).square().mean().backward()
        optimizer.step()
    assert not copies_differ(model.module[0].weight)


@slow
@clean
def test_each_rank_may_optimize_its_own_inputs():
    model = DDP(network())
    train(model, steps=1)
    delta = torch.zeros_like(x := share(1), requires_grad=True)
    attack = torch.optim.Adam([delta])
    for _ in range(2):
        (delta.grad,) = torch.autograd.grad(-model.module(x + delta).square().mean(), delta)
        attack.step()
    assert copies_differ(delta)


def meta_train(reduces):
    model = network()
    optimizer = sgd(model)
    for _ in range(2):
        train(clone := copy.deepcopy(model), steps=2)
        for parameter, adapted in zip(model.parameters(), clone.parameters(), strict=True):
            parameter.grad = adapted.grad.clone()
            if reduces:
                dist.all_reduce(parameter.grad)
        optimizer.step()
    return model, clone


@slow
@clean
def test_an_inner_loop_may_adapt_a_clone_to_the_ranks_own_task():
    model, clone = meta_train(reduces=True)
    assert copies_differ(clone[0].weight)
    assert not copies_differ(model[0].weight)


@slow
@pytest.mark.manyrank(2, fatal="warnings", finds="replica-divergence")
def test_the_outer_loop_must_still_reduce_its_gradients():
    meta_train(reduces=False)


@slow
@clean
def test_a_buffer_may_log_the_ranks_own_loss():
    inner = network()
    inner.register_buffer("last_loss", torch.zeros((), device="cuda"))
    model = DDP(inner)
    optimizer = sgd(model)
    for step in range(3):
        descend(loss := model(share(step)).square().mean(), optimizer)
        inner.last_loss.copy_(loss.detach())
    assert copies_differ(inner.last_loss)


@pytest.mark.manyrank(2, fatal="warnings", finds="replica-divergence")
@pytest.mark.parametrize("step", [1, pytest.param(600, marks=slow)])
def test_one_changed_bit_is_found_however_late(rank, step):
    model = DDP(network())
    optimizer = train(model, steps=step)
    model.module[0].weight.data.view(torch.int32)[3, 1] ^= rank
    train(model, steps=1, optimizer=optimizer)
