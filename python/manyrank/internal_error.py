"""Failures of manyrank's own, which must never pass for the program's."""

import contextlib
import dis
import errno
import os
import traceback
from pathlib import Path
from types import ModuleType

from manyrank import _core
from manyrank.build import extension

PACKAGE = f"{Path(__file__).parent}{os.sep}"


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_own_bug(error: BaseException) -> bool:
    """Whether manyrank's own code has used a name that does not exist, as a new torch may cause.

    Other exceptions from that code may be refusals, or follow from the program's arguments.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not last.tb_frame.f_code.co_filename.startswith(PACKAGE):
        return False
    reads_attribute = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]].startswith("LOAD_")
    return isinstance(error, NameError) or (
        isinstance(error, AttributeError) and isinstance(error.obj, ModuleType) and reads_attribute
    )


def report_of(error: BaseException) -> _core.Report:
    """For the host process, in place of the job's own report."""
    return _core.Report.of_internal_error(*_describe(error))


def tell_job(error: BaseException) -> bool:
    """Ends this process's job, even if the process has no devices. False if there is no job."""
    with contextlib.suppress(RuntimeError, ValueError):  # the job is gone, or its address is bad
        if job := _core.JobAddress.from_environment():
            _core.report_internal_error(job.server, *_describe(error))
            return True
    return False


def _describe(error: BaseException) -> tuple[bytes, bytes]:
    """A summary, and the traceback unless the summary says it all."""
    is_foreseen = isinstance(error, extension.BuildError | _core.InternalError)
    if is_foreseen or is_disk_full(error):
        return str(error).encode(errors="replace"), b""
    summary, details = f"{type(error).__name__}: {error}", traceback.format_exception(error)
    return summary.encode(errors="replace"), "".join(details).encode(errors="replace")
