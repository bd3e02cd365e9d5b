"""Decides, at the end of every `import torch`, whether this process gets virtual devices."""

import os
import sys

# These two are all that an ordinary `import torch` looks at.
DEVICES_VARIABLE = "MANYRANK_DEVICES"
JOB_VARIABLE = "MANYRANK_JOB"


def on_torch_import() -> None:
    """The entry point in the `torch.backends` group."""
    if os.environ.get(JOB_VARIABLE) or os.environ.get(DEVICES_VARIABLE):
        _activate()


def _activate() -> None:
    from manyrank.build import extension
    from manyrank.launch import internal_error, settings
    from manyrank.torch_compat import state

    if state.is_installed():
        return
    try:
        _install_devices()
    except Exception as error:
        is_usage = isinstance(error, settings.UsageError)
        # A host that forks its ranks is not serving yet, and reports the error itself.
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
    from manyrank.launch import settings
    from manyrank.torch_compat import installation, state

    asked = None
    if not os.environ.get(JOB_VARIABLE):
        settings.claim_outputs(sys.orig_argv)
        asked = settings.from_environment()
    elif settings.published_job().is_on_real_card:
        settings.require_cuda_torch()
    native = extension.load()
    if asked:
        report = os.fsencode(asked.report or "")
        address = _core.host_until_exit(asked.topology, asked.timeout, asked.controls, report)
        settings.publish_job(address, asked)
        state.hosts_job = True
    installation.install(native, settings.published_job())
