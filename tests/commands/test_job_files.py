"""What `manyrank submit` makes of a job file, before anything runs."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyrank.submit import job_file
from manyrank.submit.submission import Size


@pytest.fixture
def read(tmp_path_factory):
    def submission(content, nodes=None, devices=None, name="job"):
        folder = tmp_path_factory.mktemp("job")
        data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        (folder / name).write_bytes(data)
        return job_file.read(folder / name, (), Size(nodes, devices), folder)

    return submission


def shape(submission):
    return [(host.devices, host.ranks) for host in submission.allocation.hosts]


def sbatch(options):
    return f"#!/bin/bash\n#SBATCH {options}\ntrue\n"


@pytest.mark.parametrize(
    ("options", "size", "expected"),
    [
        ("-N2 --gres=gpu:a100:4 --ntasks-per-node 4", (), [(4, 4)] * 2),
        ("--gpus=8 --gpus-per-node=4 -n8", (), [(4, 4)] * 2),
        ("--nodes=3 --ntasks=3 --gpus-per-task=2", (), [(2, 1)] * 3),
        ("-n 3 --ntasks-per-node=2 --gres=scratch:10G,gpu", (), [(1, 2), (1, 1)]),
        ("-N 2-4 -G h100:3", (), [(2, 1), (1, 1)]),
        ("-N2 --gpus-per-node=2 --ntasks-per-gpu=1", (), [(2, 2)] * 2),
        ("-w gpu[07-08] --gres=gpu:1", (), [(1, 1)] * 2),
        ("-N 4 -N 1 --gres=gpu:1", (), [(1, 1)]),
        ("-N2 --exclusive --ntasks-per-node=4", (None, 4), [(4, 4)] * 2),
        ("--ntasks=8", (2, 4), [(4, 4)] * 2),
        ("--gpus=8 --ntasks=8", (None, 4), [(4, 4)] * 2),
        ("--gpus=8 --ntasks=8", (4, None), [(2, 2)] * 4),
        ("-N 128 -n 1024 --gres=gpu:8", (2, 2), [(2, 2)] * 2),
        ("-N 4 -n 4 --gpus-per-task=8", (2, 2), [(2, 1)] * 2),
    ],
)
def test_sizes_under_slurm(read, options, size, expected):
    assert shape(read(sbatch(options), *size)) == expected


def test_a_smaller_size_reaches_the_variables(read):
    job = read(sbatch("-N16 --ntasks-per-node=8 --gpus=128 --gpus-per-node=h100:8 --mem=2G"), 2, 3)
    names = "NNODES NTASKS NTASKS_PER_NODE GPUS GPUS_PER_NODE MEM_PER_NODE".split()
    assert [
        job.tasks[0].variables[f"SLURM_{one}"] for one in names
    ] == "2 6 3 6 h100:3 2048".split()


@pytest.mark.parametrize(
    "content",
    [
        b"#!/bin/bash\n#SBATCH -N 2\n#SBATCH --gres=gpu:3\necho hi\n",
        b"\xef\xbb\xbf#!/bin/bash\r\n\r\n#SBATCH -N 2 # two\r\n#SBATCH\t--gres gpu:3\r\necho hi",
        b"#!/usr/bin/env bash\n# caf\xe9\n##SBATCH -N 5\n#SBATCH --nodes='2' --gres=\"gpu:3\"\n",
        b"#!/bin/bash -l\n#SBATCH -N2 --gres=gpu:3\n  #SBATCH -N 5\n# SBATCH -N 5\n",
        b"#!/bin/bash\n#SBATCH -N2 --gres=gpu:3 -J it\\'s\nset -e\n#SBATCH -N 5 --unknown\n",
    ],
)
def test_scripts_as_people_save_them(read, content):
    job = read(content)
    assert shape(job) == [(3, 1)] * 2
    shell, path = job.tasks[0].words
    with open(path, "rb") as file:
        assert shell.endswith("bash") and file.read() == content.removeprefix(
            b"\xef\xbb\xbf"
        ).replace(b"\r", b"")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            "#SBATCH -N 2\n#SBATCH -t 5\n#SBATCH -G 6 --gpus-per-node=2",
            "line 1, 3: -N 2 and -G 6 and",
        ),
        ("#SBATCH -N 2 --gres=gpu:4\n#SBATCH -n 9 --ntasks-per-node=4", "9 tasks do not fit"),
        ("\n#SBATCH --ntask-per-node=2", "line 2: .* the nearest is --ntasks-per-node"),
        ("#SBATCH --nodes=$N", "not expanded"),
        ("#SBATCH --nodes=0 --gres=gpu", "from 1 on"),
        ("#SBATCH -J 'open", "line 1: no closing quotation"),
        ("#SBATCH --nodes = 2", "'2' is no option"),
        ("#SBATCH -N 1\n#SBATCH hetjob", "line 2: .* several parts"),
        ("#SBATCH -N 2", "give --devices"),
        ("#SBATCH -N 128 --gres=gpu:8", "at most 512 GPUs"),
        ("#$ -cwd\n#$ -l rt_F=2", "line 2: .* give --devices"),
        ("#$\t-l gpu=4,rt_F=2", "may count the site's nodes"),
        ("#$ -pe mpi", "-pe needs a value"),
        ("#PBS -l select=2", "for PBS"),
        ("#!/bin/no-such-shell\n#SBATCH -G1", "line 1: the script needs /bin/no-such-shell"),
        ("", "empty"),
        ("\0ELF", "no UTF-8 text"),
        ("apiVersion: v1\nkind: Pod", "line 2: the file must have one MPIJob or PyTorchJob"),
        ("apiVersion: v1\nkind: [", "line 2: this is no valid YAML"),
        ("apiVersion: v1\nkind: MPIJob\nspec: [a]", "line 3: spec must be a mapping"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused_with_its_line(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


WORDS = "-N -n -G -c -w -a --gres --gpus-per-task --gpus-per-node --ntasks-per-node --mem"
WORDS += " --ntasks-per-gpu"
VALUES = "1 2 3 8 0 2-1 1-3 gpu:2 gpu:x a[1-2] 999999 ² -"


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(WORDS.split()), st.sampled_from(VALUES.split()[:4] * 4 + VALUES.split())
        ),
        max_size=4,
    ),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, 2]),
)
def test_any_directives_are_refused_or_give_the_size_of_the_options(
    tmp_path_factory, pairs, nodes, devices
):
    path = tmp_path_factory.mktemp("drawn") / "job"
    path.write_text(sbatch(" ".join(map(" ".join, pairs))))
    try:
        hosts = job_file.read(path, (), Size(nodes, devices), path.parent).allocation.hosts
    except ValueError as error:
        assert str(error).startswith(str(path))
        return
    assert min(min(host.devices, host.ranks) for host in hosts) > 0
    assert nodes in (None, len(hosts)) and devices in (None, hosts[0].devices)


def test_grid_engine(read):
    job = read("""\
        #$ -S /bin/bash
        #$ -pe mpi 8 -l h_rt=1:00:00,gpu=4  # two nodes
        #$ -N train -v A=1,B -cwd -t 2-6:2 -j y -q long
        true
    """)
    variables = job.tasks[0].variables
    names = "NHOSTS NSLOTS JOB_NAME A SGE_TASK_ID SGE_TASK_LAST".split()
    assert [variables[name] for name in names] == "2 8 train 1 2 6".split()
    with open(variables["PE_HOSTFILE"]) as file:
        assert [line.split()[:2] for line in file] == [["node1", "4"], ["node2", "4"]]
    assert "these options mean nothing here: -j, -q" in job.notices


PYTORCH_JOB = """\
    apiVersion: v1
    kind: Service
    ---
    apiVersion: kubeflow.org/v1
    kind: PyTorchJob
    metadata: {name: run}
    spec:
      nprocPerNode: "4"
      pytorchReplicaSpecs:
        Master: &master
          template:
            spec:
              containers:
                - name: pytorch
                  command: [torchrun, "--node-rank=$(RANK)", $$(RANK), $(UNKNOWN), 010, no]
                  env:
                    - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                    - {name: LOG, value: $(POD).log}
                  resources: {limits: {nvidia.com/gpu: 4}}
        Worker: {<<: *master, replicas: 2}
"""


@pytest.mark.parametrize(("size", "nodes", "devices"), [((), 3, 4), ((2, 2), 2, 2)])
def test_a_pytorch_job(read, size, nodes, devices):
    job = read(PYTORCH_JOB, *size)
    assert shape(job) == [(devices, 1)] * nodes
    worker = job.tasks[1]
    assert worker.words == ["torchrun", "--node-rank=1", "$(RANK)", "$(UNKNOWN)", "010", "no"]
    names = "MASTER_ADDR WORLD_SIZE PET_NNODES PET_NPROC_PER_NODE LOG".split()
    values = ["run-master-0", nodes * devices, nodes, devices, "run-worker-0.log"]
    assert [worker.variables[name] for name in names] == list(map(str, values))
