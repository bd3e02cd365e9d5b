import pytest


def test_it_lists_the_gpus_and_their_memory(shell):
    body = """
        import subprocess

        def smi(*words):
            return subprocess.check_output(["nvidia-smi", *words], text=True).splitlines()

        rank = join()
        kept = torch.empty((rank + 1) * 12 << 20, dtype=torch.uint8, device="cuda")
        dist.barrier()
        known = [torch.cuda.get_device_properties(index) for index in range(2)]
        lines = [f"GPU {i}: {gpu.name} (UUID: GPU-{gpu.uuid})" for i, gpu in enumerate(known)]
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        assert smi("-L") == lines
        fields = "--query-gpu=index,memory.total,memory.used,temperature.gpu"
        assert smi(fields, "--format=csv") == [
            "index, memory.total [MiB], memory.used [MiB], temperature.gpu",
            "0, 64 MiB, 14 MiB, [N/A]",  # the barrier has a segment of 2 MiB
            "1, 64 MiB, 26 MiB, [N/A]",
        ]
        assert smi("-i", "1", fields, "--format=csv,noheader,nounits") == ["1, 64, 26, [N/A]"]
        dist.barrier()
    """
    shell.run(2, body, "--memory", "64MiB").clean()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--query-gpu=colour", "--format=csv"], "no field 'colour'"),
        (["--query-gpu=name"], "give --format=csv"),
        (["-L", "-i", "3"], "there is no GPU '3': this node has 3"),
    ],
)
def test_it_names_what_it_cannot_answer(shell, words, cause):
    outcome = shell.call(
        "manyrank", "exec", "--devices", 3, "--", "sh", "-c", 'nvidia-smi "$@"', "-", *words
    )
    assert outcome.status == 1
    assert cause in outcome.err
