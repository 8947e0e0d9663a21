"""Cuts a disposable copy of the script off from files, programs, the network and its peers."""

import builtins
import ctypes
import hashlib
import inspect
import io
import os
import shutil
import stat
import struct
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from dpaudit.audit.training.watch.hooks import after_import

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_ALTERING = ("remove", "unlink", "rmdir", "truncate", "chmod", "chown", "utime")
# From linux/landlock.h and linux/prctl.h.
_CREATE_RULES, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
_CHANGING_FILES, _TRUNCATING = 0b1_1111_1111_0010, 1 << 14
_OUTWARD = {
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.kill",
    "os.killpg",
    "socket.connect",
    "socket.sendto",
    "sqlite3.connect",
}
# Freeing one would wait for threads that a fork has left behind.
_REPLACED: list[Any] = []


def release_files(keep: Collection[int]) -> None:
    """After a fork: write to nothing that is open, and move no offset that the real run uses."""
    import fcntl

    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(entry.name) for entry in Path("/dev/fd").iterdir()} - {null, *keep}:
        with suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            readable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if stat.S_ISREG(mode) and readable and descriptor > 2:
                _reopen(descriptor, null)
            elif not stat.S_ISDIR(mode) and not (stat.S_ISCHR(mode) and descriptor > 2):
                os.dup2(null, descriptor)


def _reopen(descriptor: int, null: int) -> None:
    offset = os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    except OSError:
        os.dup2(null, descriptor)
        return
    os.lseek(own, offset, os.SEEK_SET)
    os.dup2(own, descriptor)
    os.close(own)


def forbid_outward_calls() -> None:
    """No programs, signals, connections or databases. The attempt fails the trial."""

    def refuse(event: str, arguments: Any) -> None:
        if event in _OUTWARD:
            raise PermissionError(f"{event} is not allowed in a probing copy")

    sys.addaudithook(refuse)


def _forbid_writes_outside(scratch: Path) -> None:
    """Linux's Landlock, where the kernel has it, also stops libraries that write from C."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if (version := libc.syscall(_CREATE_RULES, None, 0, 1)) < 1:
        return
    rights = _CHANGING_FILES | (_TRUNCATING if version >= 3 else 0)
    rules = libc.syscall(_CREATE_RULES, struct.pack("Q", rights), 8, 0)
    for folder in (scratch, "/dev", "/proc/self"):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    libc.syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)


class Diversion:
    """Sends writes to stand-ins in `scratch`. Reads find a stand-in where there is one."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = str(scratch)
        self._folder = scratch / f"writes-{os.getpid()}"
        self._folder.mkdir(exist_ok=True)
        self._diverted: dict[str, str] = {}

    def install(self) -> None:
        sys.dont_write_bytecode = True
        tempfile.tempdir = str(self._folder)
        _forbid_writes_outside(Path(self._scratch))
        system: Any = os
        for owner in (builtins, io):
            self._wrap(owner, "open", self._opening)
        self._wrap(os, "open", self._opening_descriptor)
        for name in ("stat", "lstat"):
            self._wrap(os, name, self._reading)
        for name in filter(lambda name: hasattr(os, name), _ALTERING):
            self._wrap(os, name, self._altering)
        for name in ("rename", "replace", "link", "symlink"):
            setattr(os, name, self._moving)
        system.mkdir = self._making(os.mkdir)
        setattr(shutil, "rmtree", lambda *arguments, **keywords: None)  # noqa: B010
        # These open their files in compiled code.
        for name, function, wrapper in [
            ("safetensors", "safe_open", self._reading),
            ("safetensors.torch", "serialize_file", self._writing_at(1)),
        ]:
            after_import(name, partial(self._wrap_in, name, function, wrapper))
        after_import("torch", self._install_for_torch)

    def _install_for_torch(self) -> None:
        self._wrap(sys.modules["torch"]._C, "PyTorchFileWriter", self._writing_at(0))
        scripted = sys.modules["torch"].jit.RecursiveScriptModule
        self._wrap(scripted, "save", self._writing_at(1))

    def _wrap_in(self, module: str, name: str, wrapper: Callable[[Any], Any]) -> None:
        self._wrap(sys.modules[module], name, wrapper)

    @staticmethod
    def _wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        setattr(owner, name, wrapper(getattr(owner, name)))

    def _path(self, path: Any) -> str | None:
        """The full path, if it is one that needs diverting."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        full = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
        return None if full.startswith((self._scratch, "/dev/")) else full

    def _for_reading(self, path: Any) -> Any:
        return self._diverted.get(self._path(path) or "", path) if self._diverted else path

    def _for_writing(self, path: Any, *, keep_contents: bool = False) -> Any:
        if (full := self._path(path)) is None:
            return path
        if full not in self._diverted:
            stand_in = self._folder / hashlib.sha256(os.fsencode(full)).hexdigest()[:24]
            if keep_contents and Path(full).is_file():
                shutil.copyfile(full, stand_in)
            self._diverted[full] = str(stand_in)
        return self._diverted[full]

    def _opening(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def opening(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
            if not set(mode) & set("wax+"):
                return real(self._for_reading(file), mode, *arguments, **keywords)
            if keywords.get("opener") is None:
                file = self._for_writing(file, keep_contents="r" in mode)
            return real(file, mode.replace("x", "w"), *arguments, **keywords)

        return opening

    def _opening_descriptor(self, real: Callable[..., int]) -> Callable[..., int]:
        def opening(path: Any, flags: int, *arguments: Any, **keywords: Any) -> int:
            if not flags & _WRITING:
                return real(self._for_reading(path), flags, *arguments, **keywords)
            stand_in = self._for_writing(path, keep_contents=not flags & os.O_TRUNC)
            return real(stand_in, flags, *arguments, **keywords)

        return opening

    def _reading(self, real: Callable[..., Any]) -> Callable[..., Any]:
        return lambda path, *rest, **keywords: real(self._for_reading(path), *rest, **keywords)

    def _altering(self, real: Callable[..., Any]) -> Callable[..., None]:
        def altering(path: Any, *arguments: Any, **keywords: Any) -> None:
            own = self._for_reading(path)
            if not isinstance(own, int) and self._path(own) is None:
                real(own, *arguments, **keywords)

        return altering

    def _making(self, real: Callable[..., None]) -> Callable[..., None]:
        def making(path: Any, *arguments: Any, **keywords: Any) -> None:
            if not Path(os.fsdecode(path)).is_dir():
                real(self._for_writing(path), *arguments, **keywords)

        return making

    def _moving(self, source: Any, target: Any, *arguments: Any, **keywords: Any) -> None:
        if (full := self._path(target)) is not None:
            self._diverted.pop(full, None)
        if Path(os.fsdecode(source)).is_file():
            shutil.copyfile(self._for_reading(source), self._for_writing(target))

    def _writing_at(self, place: int) -> Callable[[Any], Any]:
        def wrapper(real: Callable[..., Any]) -> Callable[..., Any]:
            def writing(*arguments: Any, **keywords: Any) -> Any:
                path = self._for_writing(arguments[place])
                return real(*arguments[:place], path, *arguments[place + 1 :], **keywords)

            return writing

        return wrapper


def forgo_backends() -> None:
    """In a fork: gloo's threads are gone, and with one process there is nothing to exchange."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    fake = _c10d().FakeProcessGroup
    kind = distributed.ProcessGroup.BackendType.CUSTOM
    for group in distributed.distributed_c10d._world.pg_map:
        for device in group._device_types:
            _REPLACED.append(group._get_backend(device))
            create = getattr(fake, "_create_internal", fake)
            group._register_backend(device, kind, create(0, 1))
        group._set_default_backend(kind)


def forgo_reduction(models: Iterable[torch.nn.Module]) -> None:
    """DistributedDataParallel needs a result from each exchange, which the stand-in lacks."""
    for module in (module for model in models for module in model.modules()):
        if _REPLACED and isinstance(module, torch.nn.parallel.DistributedDataParallel):
            with suppress(RuntimeError):  # The script has a hook of its own.
                _c10d()._register_comm_hook(module.reducer, None, _unreduced)


def _c10d() -> Any:
    """The compiled part of `torch.distributed`, which some builds lack."""
    return vars(torch._C)["_distributed_c10d"]


def _unreduced(state: object, bucket: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def forgo_rendezvous() -> None:
    """In a second run: the real run's port or file may be taken, and no peer needs them."""
    if not distributed.is_available():
        return
    start = distributed.init_process_group

    def alone(*arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(start).bind(*arguments, **keywords).arguments
        given |= {"init_method": None, "store": _c10d().HashStore(), "rank": 0, "world_size": 1}
        start(**given)

    setattr(torch.distributed, "init_process_group", alone)  # noqa: B010
