"""The allocator's peaks in a real run: in the program, the report and a finding."""

import pytest

MIB = 1 << 20

# Each weight has 4 MiB, and each activation 16 MiB.
TRAINING = """
    rank = join()
    layers = [torch.nn.Linear(1024, 1024, bias=False) for _ in range(2)]
    model = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1]).cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    def step(rows):
        model(torch.ones(rows, 1024, device="cuda")).sum().backward()  # pass
        optimizer.step()
    step(1)
    dist.barrier()
"""


def test_the_program_sees_the_cache(shell):
    body = """
        join()
        def show():
            print(torch.cuda.memory_allocated() >> 20, torch.cuda.memory_reserved() >> 20)
        small, medium, large = (torch.empty(size << 18, device="cuda") for size in (1, 3, 31))
        show()
        del large
        with torch.cuda.stream(torch.cuda.Stream()):
            other = torch.empty(12 << 18, device="cuda")
        show()
        torch.cuda.empty_cache()
        show()
        print(torch.cuda.max_memory_reserved() >> 20)
        torch.cuda.reset_peak_memory_stats()
        dist.barrier()
        """
    outcome = shell.run(1, body).clean()
    # The segments have 2, 20, 32 and 12 MiB. A rest of 1 MiB stays with its block.
    assert outcome.out.split("\n") == ["36 54", "16 66", "16 34", "66", ""]
    (peak,) = outcome.report["memory"]["peaks"]
    assert (peak["allocated"], peak["reserved"]) == (36 * MIB, 66 * MIB)
    assert "peak memory" not in outcome.err


@pytest.mark.parametrize(("setting", "status"), [("", 1), ("expandable_segments:True", 0)])
def test_fragmentation_runs_out_of_memory(shell, setting, status):
    body = f"""
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "{setting}"
        join()
        def take(mebibytes):
            return torch.empty(mebibytes << 18, device="cuda")
        take(600)
        kept = take(20), take(700)
        dist.barrier()
        """
    assert shell.run(1, body, "--memory", "1GiB").status == status


def test_a_graph_shares_its_pool_between_sizes(shell):
    body = """
        join()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            torch.empty(60 << 18, device="cuda").zero_()
            parts = [torch.empty(20 << 18, device="cuda") for _ in range(3)]
        print(torch.cuda.memory_reserved() >> 20)
        del parts
        torch.cuda.empty_cache()
        print(torch.cuda.memory_reserved() >> 20, torch.cuda.memory_allocated())
        del graph
        torch.cuda.empty_cache()
        print(torch.cuda.memory_reserved())
        dist.barrier()
        """
    assert shell.run(1, body).clean().out.split() == ["60", "60", "0", "0"]


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_out_of_memory_says_what_the_memory_held(shell, options):
    # The batch and the first activation fit.
    body = TRAINING + "    step(4096 if rank == 1 else 1)\n"
    outcome = shell.run(2, body, "--memory", "88MiB", *options)
    finding = outcome.finding("out-of-memory", [1], status=1)
    assert shell.sites(finding) == [(1, shell.line("pass"))]
    row = next(line for line in finding["message"].splitlines() if "8.00 MiB  " in line)
    assert row.split()[:10] == "rank 1 8.00 MiB 8.00 MiB 16.00 MiB 16.00 MiB".split()
    # That line has also made the gradients.
    assert f"40.00 MiB  script.py:{shell.line('pass')}" in finding["message"]


def test_a_block_is_put_down_to_the_line_of_a_library(shell):
    body = """
        import psutil
        join()
        source = "def make():\\n    return torch.empty(1 << 20, device='cuda')"
        exec(compile(source, psutil.__file__, "exec"))
        kept = make(), torch.empty(1 << 10, device="cuda")  # own
        dist.barrier()
        """
    lines = shell.run(1, body).clean().report["memory"]["peaks"][0]["lines"]
    found = [(line["file"].split("/")[-1], line["line"], line["bytes"]) for line in lines]
    assert found[:2] == [("__init__.py", 2, 4 * MIB), ("script.py", shell.line("own"), 4096)]


def test_a_capture_takes_no_ram_for_the_results_that_it_has_freed(shell):
    body = """
        import resource
        x = ones(1 << 20)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            for _ in range(200):  # 800 MiB in all
                x * 2
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100 << 10)
        """
    assert shell.run(1, body).out == "True\n"
