"""PyTorch's own strategies give no finding, not even a warning. These use the plugin themselves."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import manyrank

strict = pytest.mark.manyrank(4, fatal="warnings")


class Block(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.recomputes = recomputes

    def forward(self, x):
        def branch(x):
            return self.down(self.up(self.norm(x)).relu())

        return x + (checkpoint(branch, x, use_reentrant=False) if self.recomputes else branch(x))


def blocks(count=3, **options):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(**options) for _ in range(count))).cuda()


def train(model, optimizer=None, clip=None, passes=2):
    """With no host sync, which would order everything."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), foreach=False)
    start = [local(parameter).clone() for parameter in model.parameters()]
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(passes):
            model(torch.ones(2, 4, 8, device="cuda").cumsum(-1)).float().square().mean().backward()
        if clip:
            clip()
        optimizer.step()
    assert all(local(parameter).isfinite().all() for parameter in model.parameters())
    assert any(
        not local(now).equal(then) for now, then in zip(model.parameters(), start, strict=True)
    )
    return optimizer


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def shard(model, **options):
    for module in (*model, model):
        fsdp.fully_shard(module, **options)
    return model


@strict
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.0005},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=str,
)
def test_ddp(options):
    train(DDP(nn.Sequential(blocks(), nn.SyncBatchNorm(4).cuda()), **options))


@strict
@pytest.mark.parametrize("hook", ["fp16", "powerSGD", "zero"])
def test_ddp_with_hooks_and_sharded_optimizers(hook):
    model, optimizer = DDP(blocks()), None
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powerSGD":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    train(model, optimizer)


FSDP1 = {
    "full": {},
    "grad_op": {"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP},
    "no_shard": {"sharding_strategy": fsdp.ShardingStrategy.NO_SHARD},
    "hybrid": {"sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD},
    "prefetch": {"forward_prefetch": True, "use_orig_params": True, "limit_all_gathers": False},
    "mixed": {"mixed_precision": fsdp.MixedPrecision(torch.bfloat16, torch.float32)},
    "offload": {"cpu_offload": fsdp.CPUOffload(True)},
}


@pytest.mark.manyrank(4, nodes=2, fatal="warnings")
@pytest.mark.parametrize("name", FSDP1)
def test_fsdp1(name):
    policy, device = ModuleWrapPolicy([Block]), torch.cuda.current_device()
    model = fsdp.FullyShardedDataParallel(
        blocks(), auto_wrap_policy=policy, device_id=device, **FSDP1[name]
    )
    train(model, clip=lambda: model.clip_grad_norm_(1))
    assert model.state_dict()["0.up.weight"].shape == (16, 8)


FSDP2 = {
    "full": {},
    "kept": {"reshard_after_forward": False},
    "partly": {"reshard_after_forward": 2},
    "mixed": {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    "offload": {"offload_policy": fsdp.CPUOffloadPolicy()},
}


@strict
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", FSDP2)
def test_fsdp2(name, recomputes):
    train(shard(blocks(recomputes=recomputes), **FSDP2[name]))


@strict
@pytest.mark.parametrize("reduce_type", [None, torch.bfloat16])
def test_fsdp2_hybrid_with_prefetch_and_clipping(reduce_type):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicas", "shards"))
    model = shard(
        blocks(), mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(reduce_dtype=reduce_type)
    )
    model[0].set_modules_to_forward_prefetch([model[1], model[2]])
    train(model, clip=lambda: nn.utils.clip_grad_norm_(model.parameters(), 1))


def fsdp2_without_one_wait(rank):
    """The stream that reduces gradients no longer waits for backward to compute them."""
    model = shard(blocks())
    model(torch.ones(8, device="cuda"))
    reducing = model._get_fsdp_state()._comm_ctx.reduce_scatter_stream
    reducing.wait_stream = lambda stream: None
    train(model)


def test_fsdp2_races_if_one_stream_wait_is_taken_out():
    with pytest.raises(manyrank.FindingError, match=r"^stream-race") as caught:
        manyrank.run(fsdp2_without_one_wait, ranks=2)
    assert caught.value.ranks == [0, 1]
    assert "reduce_scatter reads it on a side stream" in str(caught.value)


@strict
@pytest.mark.parametrize("splits_sequence", [False, True])
def test_tensor_parallelism(splits_sequence):
    mesh, model = init_device_mesh("cuda", (4,)), blocks()
    layout = Shard(1) if splits_sequence else Replicate()
    plan = {
        "up": tp.ColwiseParallel(input_layouts=layout),
        "down": tp.RowwiseParallel(output_layouts=layout),
    }
    for block in model:
        tp.parallelize_module(
            block, mesh, plan | ({"norm": tp.SequenceParallel()} if splits_sequence else {})
        )
    train(model)


SCHEDULES = "GPipe 1F1B Interleaved1F1B LoopedBFS InterleavedZeroBubble ZBVZeroBubble DualPipeV"


@pytest.mark.manyrank(2, 4, fatal="warnings")
@pytest.mark.parametrize("name", SCHEDULES.split())
def test_pipeline_schedules(rank, world_size, name):
    kind = getattr(pipelining, f"Schedule{name}")
    indices = [rank]
    if name not in ("GPipe", "1F1B"):
        indices.append(2 * world_size - 1 - rank if "V" in name else world_size + rank)
    count = world_size * len(indices)
    model, device = blocks(count), torch.device("cuda", rank)
    stages = [pipelining.PipelineStage(model[index], index, count, device) for index in indices]
    schedule = kind(stages if len(stages) > 1 else stages[0], 8, loss_fn=nn.functional.mse_loss)
    x = torch.ones(8, 8, device="cuda").cumsum(-1)
    for _ in range(2):
        schedule.step(*[x] * (0 in indices), target=-x if count - 1 in indices else None)
    for index in indices:
        assert all(parameter.grad.isfinite().all() for parameter in model[index].parameters())
        assert model[index].up.weight.grad.any()


@strict
@pytest.mark.parametrize("is_async", [False, True])
def test_distributed_checkpointing(tmp_path, is_async):
    model = shard(blocks())
    optimizer = train(model)
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    saved = local(model[0].up.weight).clone()
    if is_async:
        saving = dcp.async_save(
            state, checkpoint_id=tmp_path, process_group=dist.new_group(backend="gloo")
        )
        train(model, optimizer)
        saving.result()
    else:
        dcp.save(state, checkpoint_id=tmp_path)
        train(model, optimizer)
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    assert local(model[0].up.weight).equal(saved)
