"""`manyrank submit`."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import click

from manyrank.cli.options import (
    PASS_THROUGH,
    JobCommand,
    check_outputs,
    checked_settings,
    job_options,
)
from manyrank.cluster.hosts import Host
from manyrank.launch import dry_run, supervisor
from manyrank.launch.options import Interface
from manyrank.launch.settings import MAX_DRY_RANKS, refuse_serial, usage_errors
from manyrank.submit import job_file
from manyrank.submit.job import SubmittedJob
from manyrank.submit.submission import Size
from manyrank.variable_names import DRY_RUN_VARIABLE

COUNT = click.IntRange(1, MAX_DRY_RANKS)


@click.command(cls=JobCommand, context_settings=PASS_THROUGH)
@click.option("--nodes", type=COUNT, metavar="K", help="Nodes, in place of the file's.")
@click.option("--devices", type=COUNT, metavar="N", help="GPUs on each node, likewise.")
@job_options(Interface.EXEC | Interface.SUBMIT)
@click.argument("file", metavar="JOBFILE", type=click.Path(path_type=Path))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def submit(
    nodes: int | None, devices: int | None, file: Path, arguments: tuple[str, ...], **options: Any
) -> None:
    """Run a Slurm or Grid Engine script, or a Kubeflow job, on the nodes that it asks for."""
    check_outputs(options, [file, *arguments])
    dry = dry_run.Request.take_from(options)
    if options["dry_run"]:
        os.environ[DRY_RUN_VARIABLE] = "1"  # the file may then ask for more GPUs
    scratch = Path(tempfile.mkdtemp(prefix="manyrank-submit-"))
    try:
        with usage_errors():
            submission = job_file.read(file, arguments, Size(nodes, devices), scratch)
        hosts = [
            Host(host.name, host.devices, host.devices) for host in submission.allocation.hosts
        ]
        gpus = sum(host.devices for host in hosts)
        settings = refuse_serial(
            checked_settings(gpus, nodes=len(hosts), hosts=hosts, uses_torch=False, **options)
        )
        work = dry_run.prepare(
            lambda: SubmittedJob(settings, submission, file, Path(tempfile.mkdtemp(dir=scratch))),
            settings,
            dry,
            dry_run.MOST_SEPARATE_RANKS,
        )
    except BaseException:
        shutil.rmtree(scratch)
        raise
    click.echo(f"manyrank: {click.format_filename(file)} runs on {submission}", err=True)
    supervisor.supervise(work, settings, scratch)
