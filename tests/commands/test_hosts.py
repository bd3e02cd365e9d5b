"""Lists and files of hosts, and the jobs on many nodes that `manyrank run` makes of them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyrank.cluster import hosts, slurm_lists
from manyrank.cluster.hosts import Host


def placed(text, ranks=None, per_node=None):
    return [
        (h.name, h.devices, h.ranks) for h in hosts.place(hosts.read_list(text), ranks, per_node)
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=4\nb slots=2\n",
        b"\xef\xbb\xbf# rack 1\r\na\tslots = 4  # new\r\n\r\n  b slots=2 max_slots=8",
        "a:4\r\nb : 2\r\n".encode("utf-16"),
        b"a 3 all.q@a UNDEFINED\nb 2 all.q@b 0,0:0,1\na 1 long.q@a <NULL>\n",
        b"a\na\nme@b\na\nb\na\n",
        b"a count=4\rb max-slots=2\r",
        b"a:4, b:2\n# caf\xe9\n",
    ],
)
def test_host_files_as_people_type_them(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert hosts.place(hosts.read_file(tmp_path / "hosts"), None, None) == [
        Host("a", 4, 4),
        Host("b", 2, 2),
    ]


@pytest.mark.parametrize(
    "line",
    [
        "b slots=two",
        "b slots=0",
        "b slot=4",
        "b:4 slots=4",
        "b four",
        "b[2-1]",
        "b[1",
        "$(b)",
        ":4",
        "b slots=1 slots=2",
    ],
)
def test_a_bad_line_is_named(shell, line):
    (shell.folder / "hosts").write_text(f"# mine\na slots=1\n{line}\n")
    outcome = shell.call("manyrank", "run", "--hostfile", "hosts", shell.write(""))
    assert outcome.status == 2
    assert "hosts, line 3: " in outcome.err and repr(line) in outcome.err


def megabyte(piece, start="", end=""):
    return start + piece * (1_000_000 // len(piece)) + end


HUGE = {
    "lines": (megabyte("a\n"), "more than 65536 times"),
    "hosts": ("".join(f"n{n}\n" for n in range(130_000)), "more than 8192 times"),
    "lines of ranges": (megabyte("gpu[1-4096]:8\n"), "line 17: hosts are named more than 65536"),
    "a line of hosts": (megabyte("a,"), "more than 8192 times"),
    "a line of ranges": (megabyte("a[1-4096],"), "more than 8192 ranges"),
    "ranges in brackets": (megabyte("1-4096,", "a[", "1]"), "more than 4096 hosts"),
    "a product": ("a" + "[1-4096]" * 8000, "more than 4096 hosts"),
    "nested brackets": ("a" + "[" * 8000 + "1" + "]" * 8000, "do not pair up"),
    "a long name": (megabyte("a", end="[1-4096]"), "more than 300 characters"),
    "spaces": (megabyte(" ", "a", "b"), "write a host as"),
    "digits": (megabyte("9", "a:"), "slots are a number"),
    "blank lines": (megabyte("\n"), "names no host"),
    "commas": (megabyte(","), "names no host"),
}


@pytest.mark.parametrize("name", HUGE)
def test_huge_input_is_refused_in_few_words(tmp_path, name):
    text, cause = HUGE[name]
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(ValueError, match=cause) as of_file:
        hosts.read_file(tmp_path / "hosts")
    assert len(str(of_file.value)) < 1000
    for read in (hosts.read_list, slurm_lists.expand) if name != "commas" else ():
        with pytest.raises(ValueError) as of_list:
            read(text.replace("\n", ",a"))
        assert len(str(of_list.value)) < 1000


def test_a_large_clusters_file_with_a_line_for_each_slot(tmp_path):
    names = [f"node{n:04}.cluster.example" for n in range(512)]
    (tmp_path / "hosts").write_text("".join(f"{name}\n" * 64 for name in names))
    placed = hosts.place(hosts.read_file(tmp_path / "hosts"), None, 1)
    assert placed == [Host(name, 64, 1) for name in names]


def test_ranks_fill_the_hosts_in_order():
    assert placed("gpu[08-10]:2", ranks=3) == [("gpu08", 2, 2), ("gpu09", 2, 1)]
    assert placed("a,b", ranks=5) == [("a", 3, 3), ("b", 2, 2)]
    assert placed("a,b", per_node=4) == [("a", 4, 4), ("b", 4, 4)]
    assert placed("a:8,b:8", per_node=1) == [("a", 8, 1), ("b", 8, 1)]
    assert placed("r[1-2]n[7,9],x,x") == [(n, 1, 1) for n in ("r1n7", "r1n9", "r2n7", "r2n9")] + [
        ("x", 2, 2)
    ]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.from_regex(r"(a|b-|c7x)(0?[0-9]|1[01])?", fullmatch=True), min_size=1))
def test_a_slurm_list_expands_to_what_it_was_made_of(names):
    assert slurm_lists.expand(slurm_lists.compress(names)) == names


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("ab019[]-,: @é²", max_size=14))
def test_any_list_is_read_or_refused(text):
    try:
        assert all(host.ranks > 0 for host in hosts.place(hosts.read_list(text), None, None))
    except ValueError as error:
        assert "invalid literal" not in str(error)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "say how many ranks"),
        ("-H a:2,b:2 -n 5", "room for 1 to 4 ranks"),
        ("-H a:2,b:1 --nproc_per_node 2", "b has 1 slot(s)"),
        ("-H a:65", "at most 64 devices"),
        ("-H n[1-999999999]", "more than 4096 hosts"),
        ("--hostfile nowhere", "cannot read the host file nowhere"),
        ("-n 3 --nnodes 2 --nproc-per-node 2", "do not make 3"),
        ("--nproc_per_node 2 --max_restarts 3", "only torchrun restarts"),
    ],
)
def test_a_layout_that_makes_no_sense(shell, options, cause):
    outcome = shell.call("manyrank", "run", *options.split(), shell.write(""))
    assert outcome.status == 2
    assert cause in outcome.err


def test_torchruns_spellings(shell):
    script = shell.write('print(join(), os.environ["GROUP_RANK"], torch.cuda.device_count())')
    options = "--standalone --nnodes=2 --nproc_per_node=2 --master_port 1 --rdzv-backend c10d"
    outcome = shell.call("manyrank", "run", *options.split(), script, CUDA_VISIBLE_DEVICES="7")
    assert sorted(outcome.unchecked().out.splitlines()) == ["0 0 2", "1 0 2", "2 1 2", "3 1 2"]


@pytest.mark.parametrize("host", [[], pytest.param(["--threads"], marks=pytest.mark.slow)])
def test_a_slurm_script_on_uneven_nodes(shell, host):
    script = shell.write("""
        import json, socket, subprocess
        names = subprocess.getoutput("scontrol show hostnames $SLURM_JOB_NODELIST").split()
        assert "RANK" not in os.environ and socket.gethostbyname(names[1]) == "127.77.0.2"
        rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
        torch.cuda.set_device(int(os.environ["SLURM_LOCALID"]))
        dist.init_process_group("nccl", rank=rank, world_size=size)
        dist.all_reduce(x := ones(1))
        lists = os.environ["SLURM_NODELIST"], os.environ["SLURM_TASKS_PER_NODE"]
        place = rank, socket.gethostname(), torch.cuda.device_count()
        print(json.dumps([*place, x.item(), names, *lists]))
    """)
    outcome = shell.call(
        "manyrank", "run", "-H", "gpu[01-02]:2,cpu:1", "--as", "srun", *host, script
    )
    common = [5, ["gpu01", "gpu02", "cpu"], "gpu[01-02],cpu", "2(x2),1"]
    places = [("gpu01", 2), ("gpu01", 2), ("gpu02", 2), ("gpu02", 2), ("cpu", 1)]
    assert sorted(map(json.loads, outcome.clean().out.splitlines())) == [
        [rank, *place, *common] for rank, place in enumerate(places)
    ]
    assert "srun sets no MASTER_ADDR" in outcome.err


def test_an_mpi_script_meets_at_a_host_that_is_only_a_label(shell):
    script = shell.write("""
        import socket
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        with socket.create_server((socket.gethostname(), 0)) as probe:
            own = MPI.Get_processor_name(), probe.getsockname()[1]
        name, port = world.bcast(own)
        node = world.Split_type(MPI.COMM_TYPE_SHARED)
        torch.cuda.set_device(node.rank)
        url = f"tcp://{name}:{port}"
        dist.init_process_group("nccl", url, rank=world.rank, world_size=world.size)
        dist.all_reduce(x := ones(1))
        print(name, node.allgather(world.rank), x.item())
        dist.barrier()
        try:
            world.Spawn
        except NotImplementedError as error:
            assert "has no Spawn" in str(error)
        else:
            sys.exit("it has Spawn")
    """)
    outcome = shell.call(
        "manyrank", "run", "-H", "a.invalid:2,b.invalid:2", "--as", "mpirun", script
    )
    assert set(outcome.clean().out.splitlines()) == {"a.invalid [0, 1] 4.0", "a.invalid [2, 3] 4.0"}


@pytest.mark.parametrize(
    ("command", "matching"),
    [
        (
            "mpirun -np 8 -H server1:4,server2:4 -bind-to none -x A=b python train.py -n 3",
            "A=b manyrank run -n 8 -H server1:4,server2:4 --as mpirun train.py -n 3",
        ),
        (
            "horovodrun -np 2 -H localhost:1,b:1 python -m train",
            "manyrank run -n 2 -H localhost:1,b:1 --as horovodrun -m train",
        ),
        (
            "srun --nodelist=gpu[1-2] -n 4 python train.py",
            "manyrank run -H 'gpu[1-2]' -n 4 --as srun train.py",
        ),
        (
            "deepspeed --hostfile hosts train.py",
            "manyrank run --hostfile hosts --as torchrun train.py",
        ),
        (
            "torchrun --nnodes 2 --nproc_per_node 4 --master_addr server1 train.py",
            "manyrank run --nnodes 2 --nproc-per-node 4 --as torchrun train.py",
        ),
    ],
)
def test_exec_refuses_remote_hosts(shell, command, matching):
    (shell.folder / "hosts").write_text("server1 slots=4\n")
    # Were the refusal broken, this would run and not the launcher.
    outcome = shell.call("manyrank", "exec", "--devices", 4, "--", "echo", *command.split())
    assert outcome.status == 2
    assert outcome.err.endswith(f"\n  {matching}\n")
