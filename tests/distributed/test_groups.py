import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, rand
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def members_of(group):
    found = torch.empty(dist.get_world_size(group), device="cuda")
    dist.all_gather_into_tensor(found, torch.full((1,), dist.get_rank() * 1.0).cuda(), group)
    return found.tolist()


def test_new_group(rank):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    group = dist.new_group([0, 2, 3], pg_options=options)
    if rank != 1:
        assert members_of(group) == [0, 2, 3]
        assert isinstance(group._get_backend(torch.device("cuda")), dist.ProcessGroupNCCL)
        dist.destroy_process_group(group)
    else:
        assert group == dist.GroupMember.NON_GROUP_MEMBER


def test_split_group(rank):
    halves = dist.split_group(split_ranks=[[0, 3], [1, 2]])
    assert members_of(halves) == ([0, 3] if rank in (0, 3) else [1, 2])
    some = dist.split_group(split_ranks=[[1, 3]], pg_options=dist.ProcessGroupNCCL.Options())
    if rank % 2:
        assert members_of(some) == [1, 3]
    else:
        assert not isinstance(some, dist.ProcessGroup)


def test_gloo_takes_device_and_cpu_tensors(rank):
    gloo = dist.new_group(backend="gloo")
    on_device, on_cpu = torch.ones(1, device="cuda"), torch.ones(1)
    dist.all_reduce(on_device)
    dist.all_reduce(on_device, group=gloo)
    dist.all_reduce(on_cpu, group=gloo)
    dist.monitored_barrier(gloo)
    assert (on_device.item(), on_cpu.item(), members_of(gloo)) == (16, 4, [0, 1, 2, 3])


def test_dtensor_redistributes_and_draws_distinct_shards():
    mesh = init_device_mesh("cuda", (4,))
    whole = torch.arange(16.0, device="cuda").view(4, 4)
    columns = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert torch.equal(columns.to_local(), whole[:, dist.get_rank(), None])
    torch.manual_seed(0)
    assert rand(4, 8, device_mesh=mesh, placements=[Shard(0)]).full_tensor().unique().numel() == 32


def gradients(model, x):
    model(x).sin().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def model_and_batch(*middle):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(3, 4, 1), *middle, nn.Conv1d(4, 4, 1)).cuda()
    return model, copy.deepcopy(model), torch.randn(8, 3, 5).cuda()


def test_sync_batch_norm_matches_one_device(rank):
    model, reference, x = model_and_batch(nn.BatchNorm1d(4))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    got = gradients(DistributedDataParallel(model), x.chunk(4)[rank])
    assert_close(got, gradients(reference, x))
    assert_close(list(model.buffers()), list(reference.buffers()))


def test_ddp_with_a_hook_and_over_gloo(rank):
    for group in (None, dist.new_group(backend="gloo")):
        model, reference, x = model_and_batch()
        ddp = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
        ddp.register_comm_hook(group, fp16_compress_hook)
        assert_close(gradients(ddp, x.chunk(4)[rank]), gradients(reference, x), atol=1e-3, rtol=0)


def test_fsdp2_with_mixed_precision_offload_and_replicas(rank):
    model, reference, x = model_and_batch()
    fully_shard(
        model,
        mesh=init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard")),
        mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        offload_policy=CPUOffloadPolicy(),
    )
    shards = [grad.to_local() for grad in gradients(model, x.chunk(4)[rank])]
    expected = [grad.chunk(2)[rank % 2].cpu() for grad in gradients(reference, x)]
    assert_close(shards, expected, atol=1e-2, rtol=0)


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


def test_compiled_ddp(rank):
    model, reference, x = model_and_batch(Sine())
    compiled = torch.compile(DistributedDataParallel(model))
    assert_close(gradients(compiled, x.chunk(4)[rank]), gradients(reference, x))
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"] > 0
