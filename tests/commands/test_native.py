"""Programs that were built against NCCL and the CUDA runtime."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from manyrank.launch.native_programs import HEADERS, LIBRARIES

ROOT = Path(__file__).parents[2]
PROGRAM = ROOT / "tests/commands/programs/sum.cpp"


def compile_to(folder, source, *flags, compiler="c++"):
    binary = folder / source.stem
    libraries = [f"-L{LIBRARIES}", "-lnccl", "-lcudart", f"-Wl,-rpath-link,{LIBRARIES.parent}"]
    command = [compiler, "-std=c++17", "-g", "-pthread", f"-I{HEADERS}", source, *flags, *libraries]
    # conda's mpicxx would look for its compiler by a name that only an activated shell sets.
    environment = os.environ | {"OMPI_CXX": shutil.which("c++")}
    subprocess.run([*command, "-o", binary], check=True, env=environment)
    return binary


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_to(tmp_path_factory.mktemp("sum"), PROGRAM)


def execute(shell, *words, devices=4):
    return shell.call("manyrank", "exec", "--devices", devices, "--", *words)


def line_of(mark):
    lines = PROGRAM.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"// {mark}"))


@pytest.mark.parametrize("style", ["one-thread", "threads", "processes"])
def test_each_way_of_driving_devices(shell, program, style):
    outcome = execute(shell, program, style).clean()
    assert sorted(outcome.out.splitlines()) == [f"rank {rank}: 6" for rank in range(4)]
    assert outcome.report["checked_calls"] == 4


@pytest.mark.parametrize("style", ["one-thread", "threads", "processes"])
@pytest.mark.parametrize(
    ("fault", "kind"), [("count", "collective-mismatch"), ("skip", "deadlock")]
)
def test_findings_have_cpp_lines(shell, program, style, fault, kind):
    finding = execute(shell, program, style, fault).finding(kind, [0, 1, 2, 3])
    assert finding["sites"][0] == {"rank": 0, "file": str(PROGRAM), "line": line_of("call")}


@pytest.mark.parametrize("style", ["one-thread", "threads", "processes"])
def test_on_a_played_card(shell, program, style):
    words = ["manyrank", "exec", "--devices", 4, "--on", "gpu", program, style]
    outcome = shell.call(*words, MANYRANK_CARD="virtual").clean()
    assert sorted(outcome.out.splitlines()) == [f"rank {rank}: 6" for rank in range(4)]
    faulty = shell.call(*words, "count", MANYRANK_CARD="virtual")
    faulty.finding("collective-mismatch", [0, 1, 2, 3])


def test_a_finding_ends_only_its_family_of_communicators(shell, tmp_path):
    program = compile_to(tmp_path, PROGRAM.with_name("two_families.cpp"))
    outcome = execute(shell, program, devices=2)
    outcome.finding("collective-mismatch", [0, 1])
    assert len(outcome.report["findings"]) == 1
    assert sorted(outcome.out.splitlines()) == [
        f"{family}, rank {rank}: {total}, ended with 0"
        for family, total in [("first", -1), ("second", 10 + 11)]
        for rank in range(2)
    ]


def test_one_thread_must_group_its_first_calls(shell, program):
    finding = execute(shell, program, "one-thread", "ungrouped").finding("deadlock", [0, 1, 2, 3])
    assert finding["sites"] == [{"rank": 0, "file": str(PROGRAM), "line": line_of("call")}]
    assert "between ncclGroupStart and ncclGroupEnd" in finding["message"]


def test_visible_devices(shell, program):
    words = ["manyrank", "exec", "--devices", 4, program, "threads"]
    assert shell.call(*words, CUDA_VISIBLE_DEVICES="3,0,2").clean().out.count(": 3\n") == 3
    assert "hides all devices" in shell.call(*words, CUDA_VISIBLE_DEVICES="").err


def test_a_real_mpirun(shell, tmp_path):
    program = compile_to(tmp_path, PROGRAM, "-DWITH_MPI", compiler="mpicxx")
    mpirun = "mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca pml ob1 -n 4"
    outcome = execute(shell, *mpirun.split(), program, "mpi").clean()
    assert sorted(outcome.out.splitlines()) == [f"rank {rank}: 6" for rank in range(4)]


def test_libdir_and_the_variable(shell, program):
    folder = shell.call("manyrank", "libdir").out.strip()
    outcome = shell.call(program, "threads", LD_LIBRARY_PATH=folder, MANYRANK_DEVICES="3").clean()
    assert outcome.out.count(": 3\n") == 3
    faulty = shell.call(program, "threads", "count", LD_LIBRARY_PATH=folder, MANYRANK_DEVICES="3")
    faulty.finding("collective-mismatch", [0, 1, 2])
    unasked = shell.call(program, "threads", LD_LIBRARY_PATH=folder)
    assert unasked.status == 1
    assert "set MANYRANK_DEVICES" in unasked.err
    variables = {"MANYRANK_DEVICES": "3", "MANYRANK_HTML": "absent/page.html"}
    refused = shell.call(program, "threads", LD_LIBRARY_PATH=folder, **variables)
    assert (refused.status, refused.err.count("cannot write the page")) == (2, 1)


def test_a_static_runtime_is_refused_with_the_cure(shell, tmp_path):
    source = tmp_path / "static.cpp"
    source.write_text(
        'const char* texts[] = {"cudaErrorInsufficientDriver", "libcuda.so.1"};\nint main() {}'
    )
    outcome = execute(shell, "env", compile_to(tmp_path, source))
    assert outcome.status == 2
    assert "-cudart shared" in outcome.err


def test_a_script_starts_a_program_of_the_systems_compiler(shell, tmp_path):
    """The stand-ins may need a newer C++ library. It never comes before the user's own folders."""
    source = tmp_path / "count.cpp"
    source.write_text(
        "#include <cuda_runtime.h>\n#include <iostream>\n"
        "int main() { int count = 0; cudaGetDeviceCount(&count); std::cout << count << ' '; }"
    )
    compiler = shutil.which("c++", path=os.defpath) or "c++"
    compile_to(tmp_path, source, "-Wl,--allow-shlib-undefined", compiler=compiler)
    words = ["manyrank", "exec", "--devices", 3, "sh", "-c", "./count; echo $LD_LIBRARY_PATH"]
    count, path = shell.call(*words, LD_LIBRARY_PATH="/own").unchecked().out.split()
    first, second, *_ = path.split(":")
    assert (count, second) == ("3", "/own")
    assert not list(Path(first).glob("libstdc++*"))


@pytest.mark.parametrize(("fault", "mark"), [("root", "rejected"), ("open", "never ended")])
def test_ignored_errors_are_findings(shell, tmp_path, fault, mark):
    source = PROGRAM.with_name("careless.cpp")
    words = ["manyrank", "exec", "--devices", 2, compile_to(tmp_path, source), fault]
    lines = source.read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith(f"// {mark}"))
    warned = shell.call(*words)
    (warning,) = warned.report["findings"]
    assert (warned.status, warning["kind"], warning["severity"]) == (0, "invalid-call", "warning")
    assert {(site["file"], site["line"]) for site in warning["sites"]} == {(str(source), line)}
    ranks = [0, 1] if fault == "root" else [1]
    assert warning["ranks"] == ranks
    shell.call(*words, MANYRANK_FATAL="warnings").finding("invalid-call", ranks[:1])


def exported(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(r" T (?!manyrank_)(\w+)", listing))


def test_the_table_of_functions_is_complete():
    """Each function is named in the manual, or falls under one of its patterns."""
    manual = (ROOT / "docs/functions.md").read_text()
    words = re.findall(r"`((?:__)?(?:nccl|cuda)[\w*]+)`", manual)
    patterns = [re.compile(word.replace("*", r"\w*")) for word in words]
    names = exported(LIBRARIES / "libnccl.so.2") | exported(LIBRARIES / "libcudart.so.13")
    names = {re.sub(r"^p|_pt(sz|ds)$", "", name) for name in names}
    assert len(names) > 400
    assert [name for name in names if not any(p.fullmatch(name) for p in patterns)] == []
