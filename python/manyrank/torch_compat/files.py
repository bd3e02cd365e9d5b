"""Watches what a rank does with files, so that the job can find races between ranks.

Python's audit events show what goes through open() and the os module. Compiled readers and writers
each need a patch. Files also carry order: whoever sees a file that another rank has made, or takes
a lock that it held, comes after what that rank did before.

Others may listen to the reads and writes, as parity does to find a script's checkpoints.
"""

import abc
import contextlib
import fcntl
import functools
import os
import stat
import sys
from collections.abc import Callable
from typing import Any, Literal

from manyrank.torch_compat import file_uses, rank_children
from manyrank.torch_compat.file_uses import in_a_rank, is_unwatched, name_of, tell_again_later
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

REASON = "ranks may use one file in no order"
PATCHES = Patches(REASON)
SAFETENSORS = Patches(REASON, after_import="safetensors")
SEMAPHORES = Patches(REASON, after_import="multiprocessing.synchronize")
PIPES = Patches(REASON, after_import="multiprocessing.connection")
MANAGERS = Patches(REASON, after_import="multiprocessing.managers")

# "save" is a write of tensors by compiled code. Its name is empty if it goes to a file object.
Action = Literal["read", "write", "save", "make folder"]
Listener = Callable[[Action, str], None]

_stat = os.stat
_finds_races = False
_listeners: list[Listener] = []


def install() -> None:
    global _finds_races
    _watch()
    _finds_races = True


def listen(listener: Listener) -> None:
    """It gets each action's canonical path just before the action, with or without install()."""
    _watch()
    _listeners.append(listener)


def tell(use: str, name: str, is_there: bool = False) -> None:
    if _finds_races:
        file_uses.tell(use, name, is_there)


def _announce(action: Action, path: Any, folder_fd: int | None = None) -> None:
    if _listeners and ((name := name_of(path, folder_fd)) or action == "save"):
        for listener in _listeners:
            listener(action, name)


@functools.cache
def _watch() -> None:
    for patches in (PATCHES, SAFETENSORS, SEMAPHORES, PIPES, MANAGERS):
        patches.apply()
    native().handle_file_events(
        [
            ("open", _on_open),
            ("os.rename", _on_rename),
            ("os.link", _on_link),
            ("os.symlink", _on_link),
            ("os.remove", _on_remove),
            ("os.rmdir", _on_remove_folder),
            ("os.mkdir", _on_make_folder),
            ("os.listdir", _on_listing),
            ("os.scandir", _on_listing),
            ("os.lockf", _on_lockf),
            ("fcntl.flock", _on_flock),
            ("fcntl.lockf", _on_flock),
        ]
    )


def _mode_of(name: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return _stat(name).st_mode
    return None


def _on_open(path: Any, mode: str | None, flags: int) -> None:
    if not is_unwatched(path):
        _announce("write" if flags & (os.O_WRONLY | os.O_RDWR) else "read", path)
        _tell_of_open(path, flags)


@in_a_rank
def _tell_of_open(path: Any, flags: int) -> None:
    if not (name := name_of(path)):
        return
    kind = _mode_of(name)
    if kind is not None and stat.S_ISDIR(kind):
        return
    if flags & os.O_EXCL or (kind is not None and not stat.S_ISREG(kind)):  # a lock, or a pipe
        tell("replace", name, kind is not None)
        tell("observe", name)
        tell_again_later("observe", name)
    elif flags & os.O_TRUNC:
        tell("write", name, kind is not None)
    elif flags & (os.O_APPEND | os.O_CREAT | os.O_WRONLY):
        tell("publish", name, kind is not None)
    else:
        # With "r+" each rank may write a part of its own, but the file must be there.
        tell("read", name)
        if kind is None:  # it may be polling for a flag, which can still appear before the call
            tell_again_later("observe", name)


def _on_compiled_use(use: str, path: Any) -> None:
    _announce("save" if use == "write" else "read", path)
    _tell_of_compiled_use(use, path)


@in_a_rank
def _tell_of_compiled_use(use: str, path: Any) -> None:
    name = name_of(path)
    tell(use, name, _mode_of(name) is not None)


def _on_rename(source: Any, target: Any, source_fd: int, target_fd: int) -> None:
    _announce("write", target, target_fd)
    _tell_of_rename(source, target, source_fd, target_fd)


@in_a_rank
def _tell_of_rename(source: Any, target: Any, source_fd: int, target_fd: int) -> None:
    tell("remove", name_of(source, source_fd, follows_link=False))
    tell("replace", name_of(target, target_fd, follows_link=False))


@in_a_rank
def _on_link(source: Any, target: Any, *folder_fds: int) -> None:
    tell("replace", name_of(target, folder_fds[-1], follows_link=False))


@in_a_rank
def _on_remove(path: Any, folder_fd: int) -> None:
    tell("remove", name_of(path, folder_fd, follows_link=False))


@in_a_rank
def _on_remove_folder(path: Any, folder_fd: int) -> None:
    tell("publish", name_of(path, folder_fd))


def _on_make_folder(path: Any, mode: int, folder_fd: int) -> None:
    _announce("make folder", path, folder_fd)
    _tell_of_new_folder(path, folder_fd)


@in_a_rank
def _tell_of_new_folder(path: Any, folder_fd: int) -> None:
    if name := name_of(path, folder_fd):
        if _mode_of(name) is None:
            tell("publish", name)
        tell_again_later("observe", name)  # a folder can serve as a lock


def _on_listing(path: Any) -> None:
    caller = sys._getframe().f_back
    if not (caller and caller.f_code.co_filename.startswith("<frozen importlib")):
        _tell_of_listing("." if path is None else path)


@in_a_rank
def _tell_of_listing(path: Any) -> None:
    if name := name_of(path):
        tell("search", f"{name}/", is_there=True)
        tell_again_later("observe", f"{name}/")


def _on_lockf(fd: int, command: int, length: int) -> None:
    _on_lock(fd, command == os.F_ULOCK)


def _on_flock(fd: int, operation: int, *region: Any) -> None:
    _on_lock(fd, bool(operation & fcntl.LOCK_UN))


@in_a_rank
def _on_lock(fd: int, unlocks: bool) -> None:
    name = name_of(f"/dev/fd/{fd}")
    tell("publish" if unlocks else "lock", name, is_there=True)
    if not unlocks:
        tell_again_later("lock", name)


@in_a_rank
def _on_look(path: Any, folder_fd: int | None, is_there: bool) -> None:
    tell("search", name_of(path, folder_fd, follows_link=False), is_there)


def _looking(look: Callable[..., Any]) -> Callable[..., Any]:
    """os.stat or os.access, through which a rank polls for a file."""

    @functools.wraps(look)
    def look_and_tell(path: Any, *args: Any, **options: Any) -> Any:
        result = None
        try:
            return (result := look(path, *args, **options))
        finally:
            # Each traceback that is formatted looks at the source files of its frames.
            is_source = result and type(path) is str and path.endswith(".py")
            if not is_source and not is_unwatched(path):
                _on_look(path, options.get("dir_fd"), bool(result))

    look_and_tell.__module__ = "os"  # for pickle
    abilities = os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks
    for functions in (*abilities, os.supports_effective_ids):
        if look in functions:
            functions.add(look_and_tell)
    return look_and_tell


PATCHES.derive("os.stat", _looking)
PATCHES.derive("os.access", _looking)


@PATCHES.wrap("torch._C.PyTorchFileWriter.__init__")
def _open_archive_to_write(
    create: Callable[..., None], writer: Any, /, *args: Any, **options: Any
) -> None:
    _on_compiled_use("write", args[0] if args else options.get("file_name"))
    create(writer, *args, **options)


@PATCHES.wrap("torch._C.PyTorchFileReader.__init__")
def _open_archive_to_read(
    create: Callable[..., None], reader: Any, /, *args: Any, **options: Any
) -> None:
    _on_compiled_use("read", args[0] if args else options.get("file_name"))
    create(reader, *args, **options)


@PATCHES.wrap("torch._C.ScriptModule.save")
def _save_script(
    save: Callable[..., None], module: Any, /, filename: Any, *args: Any, **options: Any
) -> None:
    _on_compiled_use("write", filename)
    save(module, filename, *args, **options)


@PATCHES.wrap("torch._C.import_ir_module")
def _load_script(load: Callable[..., Any], /, unit: Any, file: Any, *args: Any) -> Any:
    _on_compiled_use("read", file)
    return load(unit, file, *args)


@SAFETENSORS.wrap("safetensors.serialize_file")
def _save_safetensors(
    save: Callable[..., Any], /, tensor_dict: Any, filename: Any, *args: Any, **options: Any
) -> Any:
    _on_compiled_use("write", filename)
    return save(tensor_dict, filename, *args, **options)


def _watching_opens(original: type) -> type:
    """The class cannot be patched or derived from, so this one makes and claims its instances."""

    def create(cls: type, /, filename: Any, *args: Any, **options: Any) -> Any:
        _on_compiled_use("read", filename)
        return original(filename, *args, **options)

    members = {"__new__": create, "__doc__": original.__doc__, "__module__": "safetensors"}
    stand_in = abc.ABCMeta(original.__name__, (), members)
    stand_in.register(original)
    return stand_in


SAFETENSORS.derive("safetensors.safe_open", _watching_opens)

_tell_if_rank = in_a_rank(tell)
_tell_of_unflushed_writes = in_a_rank(file_uses.tell_of_unflushed_writes)


@PATCHES.wrap("torch.distributed.ProcessGroup.barrier")
def _barrier(barrier: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A barrier inside the `with open(...)` block comes before the data is written."""
    work = barrier(*args, **options)
    _tell_of_unflushed_writes()
    return work


@PATCHES.wrap("torch.distributed.distributed_c10d.rendezvous")
def _begin_rendezvous(meet: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A process that no launcher has named as a rank is watched from here on."""
    if not rank_children.serves_a_rank():
        file_uses.expect_rank()
    _tell_if_rank("observe", "a rendezvous")
    return meet(*args, **options)


@PATCHES.wrap("torch.distributed.TCPStore.__init__")
def _create_store(create: Callable[..., None], store: Any, /, *args: Any, **options: Any) -> None:
    """A store's server and its clients wait for each other. Under torchrun all are clients."""
    is_master = args[3] if len(args) > 3 else options.get("is_master")
    own, other = ("a server", "a client") if is_master else ("a client", "a server")
    _tell_if_rank("publish", own, True)
    create(store, *args, **options)
    _tell_if_rank("observe", other)


@SEMAPHORES.wrap("multiprocessing.synchronize.SemLock.__init__")
def _create_semaphore(create: Callable[..., None], /, *args: Any, **options: Any) -> None:
    """Ranks that are forked after this may share a barrier, a lock or a queue."""
    file_uses.note_shareable(os.getpid())
    create(*args, **options)


@SEMAPHORES.wrap("multiprocessing.synchronize.SemLock.__setstate__")
@PIPES.wrap("multiprocessing.connection.rebuild_connection")
@MANAGERS.wrap("multiprocessing.managers.BaseProxy._callmethod")
def _share_with_other_processes(use: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Ranks that share a barrier, a queue or a manager are ordered in a way that is not seen."""
    file_uses.note_shareable(os.getppid())
    return use(*args, **options)


@PATCHES.wrap("socket.socket.accept")
def _accept_connection(accept: Callable[..., Any], /, *args: Any) -> Any:
    """Ranks that talk over a socket of their own are ordered in a way that is not seen."""
    connection = accept(*args)
    _tell_if_rank("hide", "a socket")
    return connection
