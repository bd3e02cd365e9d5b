"""The package has no import circle, and the modules of the first release still import."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "python/manyrank"

# Every module of commit 3c60f8c, by package. `__main__` runs the command, so it is left out.
RELEASED_MODULES = {
    "": "_core activation api card cli cli_options cluster conform device doctor extension findings"
    " forkserver horovod launch marked_test parity pytest_plugin real_nccl settings torch_paths",
    "cluster.": "commands hosts labels mpi options slurm_lists variables",
    "conform.": "cases cli libraries one_card recording replay worker",
    "device.": "attention batch_norm cuda_api cuda_only_ops debugger distributed failures"
    " import_hook kernel_table one_card streams unsupported",
    "forkserver.": "client function_job messages packing server",
    "horovod.": "basics collectives helpers optimizer requests session transport",
    "launch.": "cleanup command explore job native_programs rank_process rank_state rank_threads"
    " ranks relay script signals supervisor",
    "parity.": "against_nccl entries feeds job layouts names observer optimizers",
    "stand_ins.": "horovod",
}
# The names of that commit that a program has a reason to import.
RELEASED_NAMES = {
    "manyrank": "FindingError FindingWarning inject record run",
    "manyrank.activation": "DEVICES_VARIABLE JOB_VARIABLE on_torch_import",
    "manyrank.api": "run inject show_output Call has_error values_of gpu_count needs_simulation",
    "manyrank.card": "CARD_VARIABLE VISIBLE_VARIABLE PROBE_SECONDS CAPABILITY_ATTRIBUTES Gpu"
    " is_played find hide_others nearest_known",
    "manyrank.cli": "main run parity execute examine libdir",
    "manyrank.cluster.hosts": "LARGEST_FILE Mention Host read_list read_file place",
    "manyrank.cluster.slurm_lists": "MOST_NAMES items_of expand compress",
    "manyrank.cluster.variables": "Launcher AGENT_STORE_VARIABLE PLACES LAUNCH_MARKS Place"
    " own_rank launch_mark forget_launchers Launch",
    "manyrank.conform.cases": "BUFFER_BYTES CHUNK_BYTES ROOT LARGEST_COUNT TYPES OPS REDUCTIONS"
    " COPIES FLOATS Case cases_for digest_of",
    "manyrank.conform.libraries": "HOST_TO_DEVICE DEVICE_TO_HOST LibraryError UniqueId Cuda Nccl",
    "manyrank.conform.recording": "KIND FORMAT MOST_RANKS BadRecording World Recording",
    "manyrank.conform.replay": "NAMES_SHOWN differing describe",
    "manyrank.device": "is_installed native",
    "manyrank.device.streams": "Stream Event",
    "manyrank.doctor": "LAUNCHERS examine",
    "manyrank.extension": "MODULE NATIVE UNITS BuildError load cached_binary"
    " require_python_headers ensure_built torch_version find_compiler",
    "manyrank.findings": "text_of FindingError FindingWarning",
    "manyrank.launch.native_programs": "LIBRARIES HEADERS STAND_INS ONE_CARD variables_for",
    "manyrank.parity": "active record",
    "manyrank.pytest_plugin": "LAYOUT pytest_addoption pytest_configure pytest_generate_tests"
    " pytest_runtest_call pytest_pyfunc_call rank world_size",
    "manyrank.real_nccl": "Recipe COMM_VARIABLE FIRST_SHARING_VERSION PIN MINIMUMS pin"
    " sharing_variables enter check_version name_version log_to rings_in",
    "manyrank.settings": "MAX_RANKS MAX_THREAD_RANKS DEFAULT_TIMEOUT MEMORY_VARIABLE"
    " POISON_VARIABLE REPORT_VARIABLE TIMEOUT_VARIABLE NODE_VARIABLE SEED_VARIABLE ON_VARIABLE"
    " STAND_INS File Names UsageError Settings JobAddress make_settings has_cuda_torch"
    " require_cuda_torch from_environment without_seats publish_job published_job writable",
    "manyrank.torch_paths": "torch_root include_folders library_folders",
}


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def imported_names(source, package):
    """From all import statements, also those in functions and those only for type checkers."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def import_graph():
    """`from a import b` leads to the module a.b if there is one, and otherwise to a."""
    files = {module_name(path): path for path in [*PACKAGE.rglob("*.py"), PACKAGE / "_core.pyi"]}
    graph = {}
    for module, path in files.items():
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        names = imported_names(path.read_text(), package)
        graph[module] = {name if name in files else name.rpartition(".")[0] for name in names}
        graph[module] &= files.keys()
    return graph


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_modules_import_each_other():
    assert circle_in(import_graph()) is None


def test_no_folders_import_each_other():
    """A module at the top of the package counts as a folder of its own."""

    def folder(module):
        return ".".join(module.split(".")[:2])

    folders = {}
    for module, imported in import_graph().items():
        folders.setdefault(folder(module), set()).update(
            {*map(folder, imported)} - {folder(module)}
        )
    assert circle_in(folders) is None


def test_a_circle_through_an_import_in_a_function_would_show():
    graph = import_graph()
    # activation.py has this import inside a function.
    assert "manyrank.launch.settings" in graph["manyrank.activation"]
    graph["manyrank.launch.settings"].add("manyrank.activation")
    assert "manyrank.activation" in circle_in(graph)


def test_the_released_modules_and_names_still_import():
    lines = [
        f"import manyrank.{package}{module}"
        for package, modules in RELEASED_MODULES.items()
        for module in modules.split()
    ]
    lines += [
        f"from {module} import {', '.join(names.split())}"
        for module, names in RELEASED_NAMES.items()
    ]
    lines += ["assert manyrank.device.streams is manyrank.torch_compat.streams"]
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_a_module_that_never_existed_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("manyrank.conform.missing")
