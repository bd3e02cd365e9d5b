"""What tests/device/test_library_calls.py and its neighbours cannot show in one process."""

import textwrap

import pytest

POISONED = """
padded = torch.empty(8, device="cuda")
padded[:5] = 1
torch.testing.assert_close(padded.clone(), padded)  # fails
"""


def test_a_finding_names_the_poison(shell):
    finding = shell.run(1, POISONED).finding("rank-failed", [0], status=1)
    assert shell.sites(finding) == [(0, shell.line("fails"))]
    assert "`padded` has 3 NaNs with the bits of poison" in finding["message"]


@pytest.mark.slow
@pytest.mark.parametrize("marker", ["", "@pytest.mark.manyrank(2)"])
def test_a_failed_test_names_the_poison(shell, marker):
    test = f"import pytest\n{marker}\ndef test_it():{textwrap.indent(POISONED, '    ')}"
    variables = {} if marker else {"MANYRANK_DEVICES": "1"}
    outcome = shell.call("pytest", "-q", shell.write(test, "test_it.py"), **variables)
    assert outcome.status == 1 and "3 NaNs with the bits of poison" in outcome.out


def test_without_poison_its_bits_are_the_programs_own(shell):
    body = "x = ones(1, dtype=torch.int32).neg().view(torch.float32); assert x.isfinite().all()"
    outcome = shell.run(1, body, "--no-poison")
    outcome.finding("rank-failed", [0], status=1)
    assert "poison" not in outcome.err.replace(str(shell.folder), "")


def test_ddps_bfloat16_hook_and_a_missing_sensor(shell):
    body = """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
    rank = join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).cuda())
    model.register_comm_hook(None, bf16_compress_hook)
    model(ones(1) * (2 * rank + 1.001)).backward()
    print(model.module.weight.grad.item(), torch.cuda.utilization())
    dist.destroy_process_group()
    """
    outcome = shell.run(2, body).clean()
    assert outcome.out.splitlines() == ["2.0 0"] * 2  # bfloat16 has lost the thousandth
    assert "triton" not in outcome.err
    assert outcome.report["notices"] == [
        "torch.cuda.utilization gave 0: a virtual GPU has no such sensor"
    ]


@pytest.mark.slow
def test_an_asynchronous_checkpoint_staged_in_pinned_memory(shell):
    body = """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    rank, gloo = join(), dist.new_group(backend="gloo")
    state, stager = {f"w{rank}": ones(4) + rank}, DefaultStager(StagingOptions())
    saving = dcp.async_save(state, checkpoint_id="saved", process_group=gloo, async_stager=stager)
    saving.staging_completion.result()
    state[f"w{rank}"].zero_()
    saving.upload_completion.result()
    loaded = {"w0": ones(4) * 0, "w1": ones(4) * 0}
    dcp.load(loaded, checkpoint_id="saved", process_group=gloo)
    print(loaded["w0"].sum().item(), loaded["w1"].sum().item())
    stager.close()
    dist.destroy_process_group()
    """
    outcome = shell.run(2, body)
    assert (outcome.status, outcome.out.splitlines()) == (0, ["4.0 8.0"] * 2), outcome.err
    assert "manyrank: DefaultStager copies on a stream that does not wait" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--threads",)])
def test_the_memory_history_of_fsdp_follows_its_resized_storages(shell, options):
    body = """
    from torch.distributed.fsdp import fully_shard
    rank = join()
    model = fully_shard(torch.nn.Linear(64, 64).cuda())
    optimizer = torch.optim.Adam(model.parameters())
    torch.cuda.memory._record_memory_history()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    for _ in range(2):
        model(ones(8, 64)).sum().backward()
        optimizer.step()
    traces = torch.cuda.memory._snapshot()["device_traces"]
    signs = {"alloc": 1, "free_completed": -1}
    grown = sum(signs.get(entry["action"], 0) * entry["size"] for entry in traces[rank])
    assert grown == torch.cuda.memory_stats()["requested_bytes.all.current"] - before > 0
    assert traces[1 - rank] == []
    dist.destroy_process_group()
    """
    shell.run(2, body, *options).clean()


@pytest.mark.slow
def test_a_race_in_a_replay_of_flex_attention_names_the_line_of_its_capture(shell):
    body = """
        from torch.nn.attention.flex_attention import flex_attention
        join()
        flex_attention(q := ones(1, 2, 16, 8), q, q)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = flex_attention(q, q, q)  # captured
        work = dist.all_reduce(q, async_op=True)
        graph.replay()
        work.wait()
        """
    (finding,) = shell.run(2, body).report["findings"]
    assert finding["kind"] == "stream-race"
    assert f":{shell.line('captured')} " in finding["message"]
