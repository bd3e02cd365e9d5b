"""Decides, at the end of every `import torch`, whether this process gets virtual devices."""

import os
import sys

# These two are all that an ordinary `import torch` looks at. They are spelled out here, so that it
# loads no other module of manyrank.
DEVICES_VARIABLE = "MANYRANK_DEVICES"
JOB_VARIABLE = "MANYRANK_JOB"


def on_torch_import() -> None:
    """The entry point in the `torch.backends` group."""
    if os.environ.get(JOB_VARIABLE) or os.environ.get(DEVICES_VARIABLE):
        _activate()


def _activate() -> None:
    from manyrank import internal_error
    from manyrank.build import extension
    from manyrank.launch import settings
    from manyrank.torch_compat import state

    if state.is_installed():
        return
    try:
        _install_devices()
    except Exception as error:
        is_usage = isinstance(error, settings.UsageError)
        # A host process that forks its ranks is not serving yet, and reports the error itself.
        if not is_usage and not state.ranks_connect:
            internal_error.tell_job(error)
        if not is_usage and not isinstance(error, extension.BuildError):
            raise
        # torch would bury an exception under its advice to turn plugins off.
        print(f"manyrank: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _install_devices() -> None:
    from manyrank import _core
    from manyrank.build import extension
    from manyrank.job_address import published_job
    from manyrank.launch import settings
    from manyrank.stand_ins.optimizers import apex_import, deepspeed_ops
    from manyrank.torch_compat import installation, state
    from manyrank.training import checks

    own_job = None
    with settings.usage_errors():
        job = _core.JobAddress.from_environment()
    if job is None:
        own_job = settings.from_environment(sys.orig_argv)
    elif job.is_on_real_card:
        settings.require_cuda_torch()
    native = extension.load()
    if own_job:
        settings.publish_job(_core.host_own_job(own_job.core).server, own_job)
        state.hosts_job = True
    installation.install(native, published_job())
    if not published_job().is_on_real_card:
        apex_import.install()
        deepspeed_ops.install()
    if not published_job().on_gpu:
        checks.install()
    # A host may go on to fork the ranks of other jobs, so its ranks do this for themselves.
    if settings.is_dry_run({}) and not state.ranks_connect:
        checks.become_dry_run()
