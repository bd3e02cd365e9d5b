"""What the examples share: joining the job, the training loop, and the check against one device.

Nothing here knows of manyrank. The examples run the same under torchrun.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from model import MLP, Transformer, batch, loss_of, optimizer_for
from torch import Tensor, nn

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12}


class Run:
    """One rank of an example. `flags` adds options, as keywords for add_argument."""

    def __init__(self, doc: str | None, **flags: dict[str, Any]) -> None:
        parser = argparse.ArgumentParser(description=doc)
        parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
        parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
        parser.add_argument("--steps", type=int, default=3)
        for name, keywords in flags.items():
            parser.add_argument(f"--{name}", **keywords)
        self.args = parser.parse_args()
        self.dtype: torch.dtype = getattr(torch, self.args.dtype)
        self.steps = range(self.args.steps)
        if self.args.device == "cuda":
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
            dist.init_process_group("nccl", device_id=self.device)
        else:
            self.device = torch.device("cpu")
            dist.init_process_group("gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def model(self, seed: int = 0, mlp: Callable[[], nn.Module] = MLP) -> Transformer:
        torch.manual_seed(seed)
        return Transformer(mlp).to(self.device, self.dtype)

    def train(
        self,
        model: nn.Module,
        shard: int = 0,
        shards: int = 1,
        optimizer: torch.optim.Optimizer | None = None,
        steps: range | None = None,
    ) -> None:
        optimizer = optimizer or optimizer_for(model.parameters())
        for step in self.steps if steps is None else steps:
            tokens, target = batch(step, self.device, shard, shards)
            optimizer.zero_grad()
            loss_of(model(tokens), target).backward()
            optimizer.step()

    def check(
        self, name: str, parameters: dict[str, Tensor], mlp: Callable[[], nn.Module] = MLP
    ) -> None:
        """Trains the whole model on this device alone, compares, and leaves the job."""
        reference = self.model(mlp=mlp)
        self.train(reference)
        expected = whole_parameters(reference)
        gaps = torch.stack([(p - expected[key]).abs().max() for key, p in parameters.items()])
        gap = gaps.max().nan_to_num(nan=torch.inf)
        dist.all_reduce(gap, op=dist.ReduceOp.MAX)
        matches = gap.item() <= TOLERANCE[self.dtype]
        if self.rank == 0:
            print(
                f"{name} on {self.size} ranks {'matches' if matches else 'DOES NOT match'} one"
                f" device: after {len(self.steps)} steps in {self.args.dtype}, parameters differ"
                f" by at most {gap.item():.1e}"
            )
        dist.barrier()
        dist.destroy_process_group()
        if not matches:
            raise SystemExit(1)


def whole_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Unsharded parameters by name. A collective, if the model holds DTensors."""
    return {name: _whole(parameter).detach() for name, parameter in model.named_parameters()}


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
