"""Each framework trains a small model on 4 virtual GPUs, and compares it with one device."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from slurm import free_port

from manyrank import _core

SCRIPTS = Path(__file__).parents[2] / "examples/frameworks"
TRAINING = Path(__file__).with_name("programs") / "horovod_training.py"
EXEC = "exec --devices 4 --"
MPIRUN = f"{EXEC} mpirun --allow-run-as-root -np 4 -mca pml ob1 -mca btl self,vader"
ACCELERATE = f"{EXEC} accelerate launch --multi_gpu --main_process_port PORT"

QUICK = [
    ("run -H a:2,b:2 --as horovodrun", "horovod"),
    ("run -n 4", "accelerate fsdp"),
]
SLOW = [
    (f"{MPIRUN} python", "horovod"),
    ("parity -n 4", "horovod"),
    ("run -n 4", "accelerate fsdp2"),
    (ACCELERATE, "accelerate ddp"),
    ("run -n 4", "trainer ddp"),
    (ACCELERATE, "trainer fsdp"),
    (f"{EXEC} env MASTER_PORT=PORT python", "lightning ddp"),
    ("run -H gpu[1-2]:2 --as srun", "lightning fsdp"),
    *((f"{EXEC} deepspeed --master_port PORT", f"deepspeed --stage {stage}") for stage in (1, 2)),
    (f"{EXEC} deepspeed --master_port PORT", "deepspeed --stage 3 --model gpt2"),
    *((f"{MPIRUN} python", f"deepspeed --stage {stage} --port PORT") for stage in (1, 2, 3)),
]


@pytest.mark.parametrize(
    ("launcher", "script"), QUICK + [pytest.param(*row, marks=pytest.mark.slow) for row in SLOW]
)
def test_it_matches_one_device(shell, launcher, script):
    name, *arguments = script.split()
    words = [*launcher.split(), SCRIPTS / f"with_{name}.py", *arguments]
    port = str(free_port())
    words = [word[:-4] + port if str(word).endswith("PORT") else word for word in words]
    # Under mpirun, DeepSpeed meets at the address that `hostname -I` prints.
    (shell.folder / "hostname").write_text("#!/bin/sh\necho 127.0.0.1\n")
    (shell.folder / "hostname").chmod(0o755)
    shell.environment["PATH"] = f"{shell.folder}:{shell.environment['PATH']}"
    outcome = shell.call("manyrank", *words, HF_HUB_OFFLINE="1").clean()
    assert " on 4 ranks matches one device" in outcome.out
    assert outcome.report["checked_calls"] > 0


@pytest.mark.slow
def test_the_stand_in_agrees_with_real_horovod(shell, horovod):
    launcher, start = ["env", f"PATH={horovod}:{os.defpath}", "horovodrun", "-np", 3], time.time()
    real = shell.call(*launcher, "python", TRAINING, "real.json")
    _core.remove_openmp_leftovers(int(start))
    assert real.status == 0, real.out + real.err
    shell.call(
        "manyrank", "exec", "--devices", 3, *launcher, sys.executable, TRAINING, "ours.json"
    ).clean()
    theirs, ours = (
        json.loads((shell.folder / f"{name}.json").read_text()) for name in ("real", "ours")
    )
    assert ours.keys() == theirs.keys()
    for title, expected in theirs.items():
        # Python's own max() would pass over a NaN.
        gap = np.max([abs(a - b) for a, b in zip(ours[title], expected, strict=True)])
        print(f"{title}: {gap:.1e}")
        assert gap <= (2e-4 if title == "fp16" else 1e-6) * max(map(abs, expected)), title
