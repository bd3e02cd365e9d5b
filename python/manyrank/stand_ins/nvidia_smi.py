"""Stands in for nvidia-smi, with which scripts and test harnesses count a node's GPUs."""

import datetime
import sys
from typing import Any

import click

from manyrank import _core
from manyrank.hardware import CAPABILITY, CUDA_VERSION, DRIVER_VERSION, NAME, uuid_of
from manyrank.job_address import published_job

# A virtual GPU has no sensors. The real program says this of a field that a GPU lacks.
MISSING = "[N/A]"
SENSORS = (
    *("utilization.", "temperature.", "power.", "clocks", "fan.", "pcie.", "ecc.", "pstate"),
    *("serial", "vbios_version", "persistence_mode", "memory.reserved", "pci."),
)
# Scripts call these for their logs.
SUBCOMMANDS = ("topo", "nvlink", "dmon", "pmon", "mig", "--version")
ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}

Gpu = dict[str, str]


def _gpus() -> list[Gpu]:
    """All of this node's: the real program ignores CUDA_VISIBLE_DEVICES too."""
    try:
        job = published_job()
        total, free = _core.read_device_memory(job.server, job.node)
    except (ValueError, RuntimeError) as error:
        raise click.ClickException(str(error)) from None
    return [
        {
            "index": str(index),
            "count": str(job.devices),
            "name": NAME,
            "uuid": f"GPU-{uuid_of(index)}",
            "pci.bus_id": f"00000000:{index:02X}:00.0",
            "driver_version": DRIVER_VERSION,
            "compute_cap": "{}.{}".format(*CAPABILITY),
            "timestamp": f"{datetime.datetime.now():%Y/%m/%d %H:%M:%S}.000",
            "compute_mode": "Default",
            "mig.mode.current": "Disabled",
            "memory.total": f"{total >> 20} MiB",
            "memory.used": f"{(total - free[index]) >> 20} MiB",
            "memory.free": f"{free[index] >> 20} MiB",
        }
        for index in range(job.devices)
    ]


def _chosen(gpus: list[Gpu], ids: str) -> list[Gpu]:
    by_id = {gpu[key]: gpu for gpu in gpus for key in ("index", "uuid", "pci.bus_id")}
    if missing := [one for one in ids.split(",") if one not in by_id]:
        raise click.UsageError(f"there is no GPU {missing[0]!r}: this node has {len(gpus)}")
    return [by_id[one] for one in ids.split(",")]


def _query(gpus: list[Gpu], fields: str, style: list[str]) -> list[str]:
    names = [ALIASES.get(name.strip(), name.strip()) for name in fields.split(",")]
    if unknown := [name for name in names if name not in gpus[0] and not name.startswith(SENSORS)]:
        raise click.UsageError(
            f"manyrank's GPUs have no field {unknown[0]!r}. They have {', '.join(gpus[0])}"
        )
    if "csv" not in style or set(style) - {"csv", "noheader", "nounits"}:
        raise click.UsageError("give --format=csv, and perhaps noheader and nounits after it")
    rows = [[gpu.get(name, MISSING) for name in names] for gpu in gpus]
    if "nounits" in style:
        rows = [[value.removesuffix(" MiB") for value in row] for row in rows]
    if "noheader" not in style:
        rows.insert(0, [name + " [MiB]" * name.startswith("memory.") for name in names])
    return [", ".join(row) for row in rows]


def _overview(gpus: list[Gpu]) -> list[str]:
    title = f"NVIDIA-SMI (manyrank's stand-in)  Driver Version: {DRIVER_VERSION}"
    title += "  CUDA Version: {}.{}".format(*CUDA_VERSION)
    row = "{index:>3}  {name}  {used:>10} / {total}"
    return [title, *(row.format(used=g["memory.used"], total=g["memory.total"], **g) for g in gpus)]


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-L", "--list-gpus", is_flag=True, help="Print a line for each GPU.")
@click.option("--query-gpu", metavar="FIELD,...", help="Print these fields of each GPU.")
@click.option("--format", "style", default="", metavar="csv[,noheader][,nounits]")
@click.option("-i", "--id", "ids", metavar="ID,...", help="Only these GPUs.")
@click.option("-l", "--loop", is_flag=False, flag_value="", help="Has no effect.")
@click.option("-q", "--query", is_flag=True, help="Print the usual overview.")
@click.option("-d", "--display", "-pm", "-lms", "--loop-ms", help="Have no effect.")
@click.option("-f", "--filename", type=click.File("w"), default="-", help="Print there.")
@click.option("--query-compute-apps", help="Print no process.")
def main(list_gpus: bool, query_gpu: str | None, style: str, ids: str | None, **rest: Any) -> None:
    """manyrank's stand-in for nvidia-smi, which shows the virtual GPUs of this node."""
    gpus = _chosen(_gpus(), ids) if ids else _gpus()
    if list_gpus:
        lines = ["GPU {index}: {name} (UUID: {uuid})".format(**gpu) for gpu in gpus]
    elif rest["query_compute_apps"]:
        return
    elif query_gpu is not None:
        lines = _query(gpus, query_gpu, [word.strip() for word in style.split(",")])
    else:
        lines = _overview(gpus)
    click.echo("\n".join(lines), rest["filename"])


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in SUBCOMMANDS:
        print(f"manyrank's virtual GPUs have nothing to show for `nvidia-smi {sys.argv[1]}`")
    else:
        main(prog_name="nvidia-smi")
