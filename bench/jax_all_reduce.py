"""As all_reduce.py, on JAX's 8 host devices, which are threads of one process.

Prints the median seconds of a float32 all-reduce, for each size in bytes. Each all-reduce is one
call from Python into a program that is already compiled.
"""

import argparse
import os
import statistics
import time

DEVICES = 8
ROUNDS = 10  # the first few are slower, while malloc's heap grows

# JAX reads these when it is imported.
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={DEVICES}"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402


def seconds(size: int, is_batched: bool) -> float:
    """Each device has `size` bytes, and gets the result."""
    calls = 100 if size <= 1 << 16 else 1
    reduce = jax.lax.psum if calls == 1 else jax.lax.pmax  # repeated sums would overflow
    at_once = calls if is_batched else 1

    def on_each_device(data: jax.Array) -> jax.Array:
        for _ in range(at_once):
            data = reduce(data, "ranks")
        return data

    mesh, split = Mesh(np.array(jax.devices()), ("ranks",)), PartitionSpec("ranks")
    sharding = NamedSharding(mesh, split)
    inputs = jax.device_put(np.arange(DEVICES, dtype=np.float32).repeat(size // 4), sharding)
    program = jax.shard_map(
        on_each_device, mesh=mesh, in_specs=split, out_specs=split, check_vma=False
    )
    # Donating the input would only add a copy: XLA does not reduce in place on the CPU.
    compiled = jax.jit(program).lower(inputs).compile()
    assert compiled.as_text().count(" all-reduce(") == at_once, "XLA has merged or dropped calls"

    times = []
    for _ in range(ROUNDS):
        data = inputs.block_until_ready()
        start = time.perf_counter()
        for _ in range(calls // at_once):
            data = compiled(data)
        data.block_until_ready()
        times.append((time.perf_counter() - start) / calls)
        expected = sum(range(DEVICES)) if calls == 1 else DEVICES - 1
        assert all((np.asarray(one.data) == expected).all() for one in data.addressable_shards)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--batched", action="store_true", help="compile a round as one program")
    asked = parser.parse_args()
    assert jax.device_count() == DEVICES
    print(*(seconds(size, asked.batched) for size in asked.sizes))


if __name__ == "__main__":
    main()
