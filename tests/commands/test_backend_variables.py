"""PyTorch's variables for debugging NCCL, which it reads as a process starts."""

import pytest

START = """
import os, pickle, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
"""


def run(shell, body, **variables):
    script = shell.folder / "program.py"
    script.write_text(START + body)
    return shell.call("manyrank", "run", "-n", 2, script, **variables)


@pytest.mark.slow
def test_debug_detail(shell):
    body = """
dist.all_gather_object(got := [None, None], rank)
dist.all_reduce(x := torch.ones(1, device="cuda"), group=dist.new_group(backend="gloo"))
print(got, x.item())
dist.all_reduce(torch.ones(1 + rank, device="cuda"))
"""
    outcome = run(shell, body, TORCH_DISTRIBUTED_DEBUG="DETAIL")
    assert outcome.out.count("[0, 1] 2.0") == 2
    assert "Detected mismatch between collectives" in outcome.err
    assert outcome.status != 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "size", "kept"),
    [("TORCH_FR_BUFFER_SIZE", "2", [3, 4]), ("TORCH_NCCL_TRACE_BUFFER_SIZE", "0", [])],
)
def test_the_size_of_the_flight_recorder(shell, variable, size, kept):
    body = """
for _ in range(5):
    dist.barrier()
trace = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace())
print([entry["record_id"] for entry in trace["entries"]])
"""
    outcome = run(shell, body, **{variable: size})
    assert (outcome.status, outcome.out.count(str(kept))) == (0, 2)
