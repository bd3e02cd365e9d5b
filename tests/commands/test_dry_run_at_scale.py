"""Dry runs in which only some ranks run, and the engine answers for the others."""

import json
import textwrap

import pytest

from manyrank.cluster import running_ranks

COLLECTIVES = """
    from torch.distributed.device_mesh import init_device_mesh
    rank, size = join(), dist.get_world_size()
    mesh = init_device_mesh("cuda", (size // 8, 8))
    dist.all_reduce(total := ones(1), group=mesh.get_group(0))
    dist.all_gather_object(names := [None] * size, "last" if rank == size - 1 else "other")
    dist.all_to_all_single(sizes := ones(size), torch.arange(float(size), device="cuda"))
    dist.reduce_scatter_tensor(ones(1 << 20), ones(size << 20))
    dist.all_reduce(on_cpu := torch.ones(2), group=dist.new_group(backend="gloo"))
    print("rank", rank, size, total.item(), names[0], names[-1], sizes[9].item(), on_cpu[0].item())
    dist.destroy_process_group()
"""
PIPELINE = """
    rank, size = join(), dist.get_world_size()
    stages, stride = {stages}, {stride}
    stage = rank // stride % stages
    held = ones(stage + 1, 1 << 28)  # held
    if stage > 0:
        dist.recv_object_list(told := [None], rank - stride)
        assert told == [stage - 1]
    if stage < stages - 1:
        dist.send_object_list([stage], rank + stride)
    dist.barrier()
"""


def lines_of(outcome):
    return sorted(line for line in outcome.clean().out.splitlines() if line.startswith("rank "))


def expected_lines(ranks, size):
    return sorted(f"rank {rank} {size} {size / 8} other last 9.0 {size}.0" for rank in ranks)


def test_the_engine_answers_for_the_other_ranks(shell):
    outcome = shell.run(1024, COLLECTIVES, "--dry-run", "--run-ranks", "0, 1,1023")
    assert lines_of(outcome) == expected_lines([0, 1, 1023], 1024)
    assert outcome.report["dry_run"] == {"running_ranks": [0, 1, 1023]}
    assert "only ranks 0-1, 1023 ran, and calls were matched only among them" in outcome.err
    assert "on 3 of 1024 ranks" in outcome.err


@pytest.mark.slow
def test_ranks_that_take_too_much_ram_give_way_to_fewer(shell):
    body = """
        import time
        held = b"x" * (20 << 20)
        time.sleep(0 if "MANYRANK_RUNNING_RANKS" in os.environ else 100)
        join()
        dist.barrier()
        """
    tight = "from manyrank import cli, launch; launch.dry_run.MOST_RAM = 400 << 20; cli.main()"
    outcome = shell.call("python", "-c", tight, "run", "--dry-run", "-n", 24, shell.write(body))
    assert outcome.status == 0
    assert "24 ranks take more than 400.00 MiB of RAM, so the job starts again" in outcome.err
    assert "no findings in 16 NCCL calls on 16 of 24 ranks" in outcome.err


def test_the_last_rank_is_among_those_that_run(shell):
    body = """
        rank, size = join(), dist.get_world_size()
        for batch in torch.arange(1023).tensor_split(size)[rank]:
            dist.all_reduce(ones(1 << 20))
        torch.cuda.synchronize()
        """
    outcome = shell.run(256, body, "--dry-run")
    assert outcome.report["findings"][0]["kind"] == "deadlock"
    assert "rank 255" in outcome.report["findings"][0]["message"]


@pytest.mark.parametrize(
    ("stages", "stride", "starts"),
    [
        (8, 64, 1),
        pytest.param(16, 32, 2, marks=pytest.mark.slow),
        pytest.param(4, 1, 2, marks=pytest.mark.slow),
    ],
)
def test_every_stage_of_a_pipeline_runs(shell, stages, stride, starts):
    outcome = shell.run(512, PIPELINE.format(stages=stages, stride=stride), "--dry-run").clean()
    peaks = outcome.report["memory"]["peaks"]
    assert sorted({peak["allocated"] >> 30 for peak in peaks}) == [*range(1, stages + 1)]
    assert outcome.err.count("dry run: starting") == starts


def test_a_peer_that_was_left_out_is_named(shell):
    body = """
        join()
        dist.recv(x := torch.zeros(1, device="cuda"), 5)
        dist.broadcast(y := torch.zeros(1, device="cuda"), 6)
        print(x.item(), y.item())
        """
    outcome = shell.run(256, body, "--dry-run", "--run-ranks", "0")
    assert (outcome.status, outcome.out) == (0, "1.0 1.0\n")
    assert [one["kind"] for one in outcome.report["findings"]] == ["nothing-checked"] * 2
    assert "from rank 5" in outcome.err and "from rank 6" in outcome.err


@pytest.mark.parametrize("size", [64, 32])
def test_a_root_that_is_missed_in_one_stage_is_added_in_all(size):
    starts, last, root = range(0, 512, size), size - 1, size - 8
    running = [start + at for start in starts for at in (0, last)]
    chosen = running_ranks.next_choice(512, running, [(last, root, [])])
    assert chosen == [start + at for start in starts for at in (0, root, last)]


def missed_in_groups(running, stride, members):
    for rank in running:
        first = rank - rank // stride % members * stride
        group = list(range(first, first + stride * members, stride))
        yield rank, group[group.index(rank) - 1], group


@pytest.mark.parametrize(
    ("pipeline", "rings", "has_rings"),
    [
        ((16, 32), [], True),
        ((1, 4), [], True),
        ((1, 8), [], True),
        ((8, 8), [], True),
        ((8, 16), [], True),
        ((32, 16), [(1, 2)], True),
        ((32, 16), [(1, 8)], False),
        ((64, 8), [(1, 8)], False),
    ],
)
def test_pipelines_stay_whole_if_the_peers_are_too_many(pipeline, rings, has_rings):
    running, missed = running_ranks.first_choice(512), []
    for shape in (*rings, pipeline):
        missed += missed_in_groups(running, *shape)
        running = running_ranks.next_choice(512, running, missed)
    assert running[0] == 0 and len(running) <= 48
    assert all({*group} <= {*running} for *_, group in missed_in_groups(running, *pipeline))
    needed = [peer for shape in rings for _, peer, _ in missed_in_groups(running, *shape)]
    assert ({*needed} <= {*running}) == has_rings
    assert running_ranks.lacks_peers(running, missed) != has_rings


@pytest.mark.slow
def test_a_stage_that_does_not_fit_is_found_after_a_restart_for_rings(shell):
    body = """
        rank = join()
        mesh = dist.init_device_mesh("cuda", (8, 8, 8))
        calls = [
            dist.P2POp(call, ones(1 << 20), group=mesh.get_group(2), group_peer=(rank + step) % 8)
            for call, step in ((dist.isend, 1), (dist.irecv, -1))
        ]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        if rank >= 64:
            dist.recv(ones(1 << 20), rank - 64, mesh.get_group(0))
        if rank < 448:
            dist.send(ones(1 << 20), rank + 64, mesh.get_group(0))
        dist.barrier()
        ones(90 if rank // 64 == 3 else 1, 1 << 28)
        """
    outcome = shell.run(512, body, "--dry-run")
    errors = [one for one in outcome.report["findings"] if one["severity"] == "error"]
    assert [(one["kind"], one["ranks"]) for one in errors] == [("out-of-memory", [192])]


def test_a_second_rendezvous_ends_no_rank_and_a_failure_names_the_absent_ones(shell):
    body = """
        rank = join()
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        dist.broadcast_object_list(port := [store.port if rank == 0 else None])
        if rank == 255:
            next(dist.rendezvous(f"tcp://{os.environ['MASTER_ADDR']}:{port[0]}", 1, 2))
            raise RuntimeError("after the meeting")
        dist.barrier()
        """
    outcome = shell.run(256, body, "--dry-run", "--run-ranks", "0,255")
    (finding,) = outcome.report["findings"]
    assert (finding["kind"], finding["ranks"]) == ("rank-failed", [255])
    assert "after the meeting" in finding["message"]
    assert "The values from the ranks that did not run are made up" in finding["message"]


@pytest.mark.slow
def test_a_checkpoint_is_saved_and_loaded_beside_gloo(shell):
    body = """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, zeros
        join(backend="cpu:gloo,cuda:nccl")
        mesh = dist.init_device_mesh("cuda", (32, 8))
        dist.all_reduce(count := torch.ones(1), group=mesh.get_group(1))
        weight = zeros(4096, 4096, device_mesh=mesh, placements=[Shard(0), Shard(1)])
        copies = [torch.full((4,), float(at), device="cuda") for at in range(5)]
        dcp.save(state := {"weight": weight, "copies": copies}, checkpoint_id="saved")
        torch._foreach_zero_(copies)
        dcp.load(state, checkpoint_id="saved")
        print(count.item(), sum(copies)[0].item())
        """
    words = ["run", "-n", 256, "--dry-run", "--run-ranks", "0,255", shell.write(body)]
    outcome = shell.call("manyrank", *words, TORCH_DISTRIBUTED_DEBUG="DETAIL").clean()
    assert outcome.out == "8.0 10.0\n" * 2


@pytest.mark.parametrize("ranks", [129, 130, 192, 512, 1000, 16384])
def test_the_first_choice_has_both_ends_and_few_ranks(ranks):
    chosen = running_ranks.first_choice(ranks)
    assert (chosen[0], chosen[-1]) == (0, ranks - 1) and len(chosen) <= 16


@pytest.mark.slow
@pytest.mark.parametrize(
    "launch",
    [
        "srun --ntasks-per-node=8 bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS"
        " LOCAL_RANK=$SLURM_LOCALID python script.py'",
        "srun torchrun --nnodes 8 --nproc-per-node 8 --rdzv-backend c10d"
        " --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT script.py",
        "srun bash -c 'torchrun --nnodes 8 --nproc-per-node 8 --node-rank $SLURM_NODEID"
        " --master-addr $MASTER_ADDR --master-port $MASTER_PORT script.py'",
    ],
    ids=["tasks", "c10d", "static"],
)
def test_a_submitted_job_starts_only_those_ranks(shell, launch):
    shell.write(COLLECTIVES)
    job = f"""\
        #!/bin/bash
        #SBATCH --nodes=8 --gres=gpu:8
        export MASTER_ADDR=$(scontrol show hostnames | head -n 1) MASTER_PORT=2${{SLURM_JOB_ID: -4}}
        echo nodes $(srun hostname | wc -l)
        {launch}
        """
    (shell.folder / "job").write_text(textwrap.dedent(job))
    outcome = shell.call("manyrank", "submit", "--dry-run", "--run-ranks", "0,63", "job")
    assert lines_of(outcome) == expected_lines([0, 63], 64)
    assert "nodes 8" in outcome.out


@pytest.mark.slow
def test_a_kubeflow_job_starts_only_those_pods(shell):
    shell.write(COLLECTIVES)
    container = {
        "name": "pytorch",
        "command": ["torchrun", "script.py"],
        "resources": {"limits": {"nvidia.com/gpu": 8}},
    }
    pod = {"template": {"spec": {"containers": [container]}}}
    replicas = {"Master": {"replicas": 1, **pod}, "Worker": {"replicas": 7, **pod}}
    job = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "large"}}
    job["spec"] = {"nprocPerNode": "8", "pytorchReplicaSpecs": replicas}
    (shell.folder / "job.yaml").write_text(json.dumps(job))
    outcome = shell.call("manyrank", "submit", "--dry-run", "--run-ranks", "0,63", "job.yaml")
    assert lines_of(outcome) == expected_lines([0, 63], 64)
