"""Saves the tests the import of torch, which is most of a short `manyrank run`.

A server imports what a job's host would, in the same order. For each command it forks, and the
child runs the installed `manyrank` script with the command's own arguments, folder, environment
and output. Three things differ from a new process: OpenMP has one thread even for a lone rank, all
commands share a hash seed, and the garbage collector runs at other moments. The marker `fresh`, or
TEST_FRESH=1 for all tests, does without the server.
"""

import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import psutil

SCRIPT = Path(sys.executable).with_name("manyrank")
# These change what a host makes of torch as it imports it.
OWN_IMPORT = ("--on", "--comm", "--against", "--recipe")
MESSAGE_BYTES = 1 << 20


def can_serve(words):
    is_job = words[:2] in (["manyrank", "run"], ["manyrank", "parity"])
    return is_job and not any(word.partition("=")[0] in OWN_IMPORT for word in words)


class CommandServer:
    """The tests' side. The server starts at first need, and ends when its socket is closed."""

    def __init__(self):
        self._socket = self._process = None

    def call(self, words, folder, environment, timeout):
        """Returns the exit status, the output and the errors."""
        if self._process is None:
            self._start(environment)
        request = json.dumps([words[1:], str(folder), environment]).encode()
        with _text_file() as out, _text_file() as err:
            try:
                socket.send_fds(self._socket, [request], [out.fileno(), err.fileno()])
                self._socket.settimeout(timeout)
                answer = self._socket.recv(MESSAGE_BYTES)
                assert answer, "the command server has ended; its errors are in pytest's output"
            except BaseException:
                self.stop()
                raise
            out.seek(0)
            err.seek(0)
            return int(answer), out.read(), err.read()

    def survivors(self):
        """The server adopts orphans, so whatever a command leaves is its descendant."""
        if self._process is None:
            return []
        running = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                running += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        return running

    def stop(self):
        if self._process is not None:
            for process in self.survivors():
                process.kill()
            self._socket.close()
            self._process.wait()
            self._process = None

    def _start(self, environment):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno())],
                env={name: value for name, value in environment.items() if name != "TEST_MARK"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )


def _text_file():
    return tempfile.TemporaryFile("w+", errors="replace")


def _import_as_a_host():
    """Returns the variables that the imports have set."""
    from manyrank import _core
    from manyrank.launch import ranks

    _core.adopt_orphans()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["MANYRANK_JOB"] = "none:1"  # nothing connects to it; each host names its own
    before = dict(os.environ)
    ranks.preload(*ranks.PRELOADED)
    return {name: value for name, value in os.environ.items() if before.get(name) != value}


def _be_command(words, folder, environment, outputs):
    status = 1
    try:
        os.setsid()
        # LLVM's OpenMP makes this file in each fork. A new `manyrank` has not loaded it yet.
        Path(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}").unlink(missing_ok=True)
        for target, fd in enumerate(outputs, 1):
            os.dup2(fd, target)
            os.close(fd)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        sys.argv = [str(SCRIPT), *words]
        sys.orig_argv = [sys.executable, *sys.argv]
        runpy.run_path(str(SCRIPT), run_name="__main__")
    except SystemExit as request:
        status = request.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _serve(tests):
    sys.path[0] = str(SCRIPT.parent)
    from_imports = _import_as_a_host()
    while True:
        request, outputs, _, _ = socket.recv_fds(tests, MESSAGE_BYTES, 2)
        if not request:
            return
        words, folder, environment = json.loads(request)
        if (command := os.fork()) == 0:
            tests.close()
            _be_command(words, folder, environment | from_imports, outputs)
        for fd in outputs:
            os.close(fd)
        while (ended := os.wait())[0] != command:
            pass
        tests.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
