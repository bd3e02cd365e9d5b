"""Measures each row of docs/figures.md beside its peer, in turns, and prints the ratios."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from measure import benchmark, in_turns, labelled, peak_mebibytes, printed, seconds

HERE = Path(__file__).parent
EXAMPLE = HERE.parent / "examples/parallel3d.py"
TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 8".split()
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none -np 8".split()
SHARED_MEMORY = "--mca btl self,vader --mca pml ob1".split()
# JAX allocates each result. Without these, page faults take most of a large all-reduce's time.
MALLOC_KEEPS_MEMORY = "MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=-1".split()
RUN = "manyrank run -n".split()
UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "MiB": 1}
PARTS = ("example", "python", "jax", "cpp", "layer", "step", "mesh", "wide", "test", "growth")


class Row(NamedTuple):
    work: str
    ours: float
    peer: str
    theirs: float
    unit: str
    target: float | None = None  # the largest ratio that meets it

    def __str__(self) -> str:
        ours, theirs = (
            f"{value * UNITS[self.unit]:.4g} {self.unit}" for value in (self.ours, self.theirs)
        )
        ratio = self.ours / self.theirs
        verdict = (
            f"{self.target:6.3g} {'met' if ratio <= self.target else 'MISSED'}"
            if self.target
            else ""
        )
        return f"{self.work:42} {ours:>10}  {self.peer:17} {theirs:>10} {ratio:7.3g} {verdict}"


class Table:
    def __init__(self, build: Path, rounds: int) -> None:
        self._mpi = build / "bench/manyrank_mpi_bench"
        self._cpp = lambda name: partial(benchmark, build / "bench/manyrank_bench", name)
        self._turns = partial(in_turns, rounds)

    def example(self) -> Iterator[Row]:
        commands = (*RUN, 8, EXAMPLE), (*TORCHRUN, EXAMPLE, "--device", "cpu")
        (ours,), (theirs,) = self._turns(*(partial(seconds, *words) for words in commands))
        yield Row("3D example, whole command", ours, "torchrun + Gloo", theirs, "s", 1 / 3)
        ours, theirs = (peak_mebibytes(*words) for words in commands)
        yield Row("  its memory", ours, "torchrun + Gloo", theirs, "MiB", 1 / 3)

    def python(self) -> Iterator[Row]:
        script = partial(printed, *RUN, 8, HERE / "all_reduce.py", 1 << 10, 32 << 20)
        ours, theirs = self._turns(script, partial(script, "--device", "cpu"))
        yield Row("Python all-reduce, 1 KiB", ours[0], "Gloo", theirs[0], "ms", 1 / 30)
        yield Row("Python all-reduce, 32 MiB", ours[1], "Gloo", theirs[1], "ms", 1 / 4)
        # Gloo suffers far more than manyrank does from having more ranks than cores.
        script = partial(printed, *RUN, 2, HERE / "all_reduce.py", 1 << 10, 32 << 20)
        ours, theirs = self._turns(script, partial(script, "--device", "cpu"))
        yield Row("  on 2 ranks, 1 KiB", ours[0], "Gloo", theirs[0], "ms")
        yield Row("  on 2 ranks, 32 MiB", ours[1], "Gloo", theirs[1], "ms")

    def jax(self) -> Iterator[Row]:
        """JAX's 8 host devices are threads that all run one compiled program."""
        sizes, script = (1 << 10, 32 << 20), (sys.executable, HERE / "jax_all_reduce.py")
        ours, theirs, batched, kept = self._turns(
            partial(printed, *RUN, 8, HERE / "all_reduce.py", *sizes),
            partial(printed, *script, *sizes),
            partial(printed, *script, "--batched", sizes[0]),
            partial(printed, "env", *MALLOC_KEEPS_MEMORY, *script, sizes[1]),
        )
        yield Row("Python all-reduce, 1 KiB", ours[0], "JAX", theirs[0], "ms")
        yield Row("  JAX with 100 calls in one program", ours[0], "JAX", batched[0], "ms")
        yield Row("Python all-reduce, 32 MiB", ours[1], "JAX", theirs[1], "ms")
        yield Row("  JAX with a malloc that keeps memory", ours[1], "JAX", kept[0], "ms")

    def cpp(self) -> Iterator[Row]:
        kinds = "float32_sum bfloat16_sum bfloat16_avg float16_sum float16_avg".split()
        mpi, small, copy, *large = self._turns(
            partial(printed, *MPIRUN, *SHARED_MEMORY, self._mpi),
            self._cpp("all_reduce/small"),
            self._cpp("copy_on_two_threads"),
            *(self._cpp(f"all_reduce/{kind}") for kind in kinds),
        )
        yield Row("C++ all-reduce, 32 MiB, float32 sum", large[0][0], "Open MPI", mpi[1], "ms")
        for kind, (time, _) in zip(kinds, large, strict=True):
            work, target = (
                f"C++ all-reduce, 32 MiB, {kind.replace('_', ' ')}",
                1.25 if "32" in kind else 2,
            )
            yield Row(work, time, "the copy", copy[0], "ms", target)
        yield Row("C++ all-reduce, 1 KiB, fibers", small[0], "Open MPI", mpi[0], "us", 1 / 4)

    def layer(self) -> Iterator[Row]:
        for width, target in ((256, 1.1), (32, 1.5)):
            ((theirs, ours),) = self._turns(partial(printed, *RUN, 1, HERE / "layer.py", width))
            yield Row(f"A layer's step, width {width}", ours, "CPU tensors", theirs, "ms", target)

    def step(self) -> Iterator[Row]:
        times = labelled(*RUN, 1, HERE / "step.py")
        for case, target in {
            "float32": 1.1,
            "bfloat16": 1.4,
            "float16": 1.4,
            "2,048 tokens": 1.15,
            "tiny tensors": 1.6,
            "large temporaries": 0.7,
        }.items():
            ours, theirs = times[case], times[f"{case} on the CPU"]
            yield Row(f"A Llama block, {case}", ours, "float32 on the CPU", theirs, "ms", target)
        yield Row("  its time in the system", times["system"], "all", times["all"], "s", 0.1)

    def mesh(self) -> Iterator[Row]:
        few, many = self._turns(self._cpp("step_on_mesh/1024"), self._cpp("step_on_mesh/16384"))
        yield Row(
            "16,384 fibers, one 3D step, for each rank",
            many[0] / 16384,
            "1,024 fibers",
            few[0] / 1024,
            "us",
            2,
        )
        yield Row("  their memory in all", many[1], "the limit", 4096, "MiB", 1)

    def wide(self) -> Iterator[Row]:
        """One round, since it is long."""
        few, many = (*RUN, 8, EXAMPLE), (*RUN, 64, EXAMPLE, "--pp", 4, "--tp", 4)
        ours, gloo, eight = (
            seconds(*words)[0] for words in (many, (*many, "--device", "cpu"), few)
        )
        yield Row("3D example on 64 ranks", ours, "forked, on Gloo", gloo, "s")
        yield Row("  its time for each rank", ours / 64, "8 ranks", eight / 8, "s", 1)
        yield Row(
            "  its memory for each rank",
            peak_mebibytes(*many) / 64,
            "8 ranks",
            peak_mebibytes(*few) / 8,
            "MiB",
            1,
        )

    def test(self) -> Iterator[Row]:
        spawn, processes, threads = printed(sys.executable, HERE / "one_test.py")
        yield Row("A small test on 4 ranks", processes, "mp.spawn + Gloo", spawn, "s")
        yield Row("  as threads", threads, "mp.spawn + Gloo", spawn, "s")

    def growth(self) -> Iterator[Row]:
        """In proportion is 10. A quarter more is allowed for caches and noise."""
        for what, names in {
            "steps": ("10000/1/1", "100000/1/1"),
            "tensor size": ("10/16384/1", "10/163840/1"),
            "communicators": ("10/1/500", "10/1/5000"),
        }.items():
            once, tenfold = self._turns(*(self._cpp(f"growth/{name}") for name in names))
            yield Row(f"Ten times the {what}", tenfold[0], "once", once[0], "s", 12.5)
            yield Row("  its memory", tenfold[1], "once", once[1], "MiB", 12.5)
        few, many = (labelled(*RUN, 2, HERE / "long_lists.py", n) for n in (2_000, 20_000))
        for what, time in many.items():
            yield Row(f"20,000 tensors: {what}", time, "2,000 tensors", few[what], "ms", 12.5)


def main() -> None:
    parser = argparse.ArgumentParser("./dev bench", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=3, help="of each measurement")
    parser.add_argument("--only", action="append", choices=PARTS)
    asked = parser.parse_args()
    if asked.rounds < 1:
        parser.error("--rounds must be at least 1")
    seconds(*RUN, 2, HERE / "all_reduce.py", 4)  # compiles on first use, and warms the file cache
    table = Table(asked.build, asked.rounds)
    print(f"{'':42} {'manyrank':>10}  {'beside':28} {'ratio':>7} target")
    for part in asked.only or PARTS:
        for row in getattr(table, part)():
            print(row, flush=True)


if __name__ == "__main__":
    main()
