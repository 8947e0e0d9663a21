"""Leads a script's calls on files into its copy of them, whichever library makes them."""

import builtins
import bz2
import io
import os
import pkgutil
import subprocess
import sys
import tarfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, wraps
from typing import Any, Self
from weakref import WeakSet

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.runtime.patching import ImportHook, Patch, Site, replaced
from dpaudit.audit.runtime.script.folder import Access, Folder

_READING = ("stat", "lstat", "access", "chdir", "listxattr", "getxattr")
_CHANGING = (
    "mkdir",
    "rmdir",
    "remove",
    "unlink",
    "truncate",
    "chmod",
    "chown",
    "utime",
    "setxattr",
)
_MOVING = ("rename", "replace", "link", "symlink")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The function through which each library hands a path to native code, or to an `open` that it kept.
_NATIVE = {
    "polars._utils.various": "normalize_filepath",
    "pyarrow.util": "_stringify_path",
    "pyarrow.lib": "encode_file_path",
    "sqlite3": "connect",
    "sqlite3.dbapi2": "connect",
    "torch.serialization": "_open_zipfile_writer",
    "numpy.lib._datasource": "open",
}
_NATIVE_MODULES = (*_NATIVE, "safetensors", "torch.jit")
_PATH_NAMES = {"path", "file", "filename", "name", "src", "dst", "database"}

# Not a context variable, since the script's own threads must see it.
_current: list[Folder] = []
_open_files: WeakSet[Any] = WeakSet()
_thread = threading.local()


def find_file_calls() -> None:
    """Before forking for many runs, each of which would else look through all modules."""
    with _PATCH.applied():
        pass


@contextmanager
def redirected(folder: Folder) -> Iterator[None]:
    """Meanwhile all paths lead into `folder`. Files that were left open are closed at the end."""
    _guard()
    finders = {p: one for p, one in sys.path_importer_cache.items() if os.path.isabs(p)}
    with ExitStack() as stack:
        stack.enter_context(_PATCH.applied())
        stack.enter_context(_patched_on_import())
        stack.enter_context(replaced(sys, "path_hooks", [_users_modules, *sys.path_hooks]))
        stack.enter_context(replaced(sys, "path_importer_cache", finders))
        stack.callback(close_files)
        stack.callback(_current.pop)
        _current.append(folder)
        yield


@contextmanager
def _patched_on_import() -> Iterator[None]:
    """For the native readers and writers that the script is the first to import."""

    def patch(module: str) -> None:
        for home, name, make in _native_sites(module):
            stack.enter_context(replaced(home, name, make(getattr(home, name))))

    with ExitStack() as stack:
        sys.meta_path.insert(0, hook := ImportHook())
        stack.callback(sys.meta_path.remove, hook)
        hook.actions = {module: [partial(patch, module)] for module in _NATIVE_MODULES}
        yield


@contextmanager
def unredirected() -> Iterator[None]:
    """For the audit's own files, while the script runs."""
    before, _thread.asking = getattr(_thread, "asking", False), True
    try:
        yield
    finally:
        _thread.asking = before


def close_files() -> None:
    for stream in list(_open_files):
        with suppress(OSError, ValueError):
            stream.close()
    _open_files.clear()


def _ask(question: Callable[..., Any], path: Any, *args: Any, **keywords: Any) -> Any:
    """The folder's answer. None for what is no path, and for the folder's own calls."""
    if not _current or getattr(_thread, "asking", False):
        return None
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    _thread.asking = True
    try:
        return question(_current[-1], os.fsdecode(path), *args, **keywords)
    finally:
        _thread.asking = False


def _place(path: Any, access: Access) -> Any:
    if (placed := _ask(Folder.place, path, access)) is None:
        return path
    return os.fsencode(placed) if isinstance(path, bytes) else placed


def _note_opened(folder: Folder, path: str) -> None:
    folder.data_was_opened |= folder.is_private(folder.real(path))


def _with_paths(original: Any, access: Access, places: tuple[int, ...] = (0,)) -> Any:
    @wraps(original)
    def call(*args: Any, **keywords: Any) -> Any:
        if any(name.endswith("dir_fd") and fd is not None for name, fd in keywords.items()):
            return original(*args, **keywords)
        given = [_place(one, access) if at in places else one for at, one in enumerate(args)]
        named = {n: _place(v, access) if n in _PATH_NAMES else v for n, v in keywords.items()}
        return original(*given, **named)

    return call


def _open(original: Any) -> Any:
    @wraps(original)
    def opened(file: Any, mode: str = "r", *args: Any, **keywords: Any) -> Any:
        reads = not set(mode) & set("wax+")
        access = Access.READ if reads else Access.REPLACE if "w" in mode else Access.CHANGE
        stream = original(_place(file, access), mode, *args, **keywords)
        if "r" in mode:
            _ask(_note_opened, file)
        if not reads and _ask(Folder.real, file):
            _open_files.add(stream)
        return stream

    return opened


def _os_open(original: Any) -> Any:
    @wraps(original)
    def opened(path: Any, flags: int, *args: Any, **keywords: Any) -> Any:
        if keywords.get("dir_fd") is None:
            path = _place(path, Access.CHANGE if flags & _WRITES else Access.READ)
        return original(path, flags, *args, **keywords)

    return opened


class _Entry:
    """An `os.DirEntry` of the copy or of the original, under the path that was asked for."""

    def __init__(self, entry: os.DirEntry[str], folder: str) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _entries(folder: Folder, path: str) -> list[_Entry]:
    with os.scandir(folder.place(path, Access.READ)) as copied:
        found = {entry.name: entry for entry in (*folder.not_copied(path), *copied)}
    return [_Entry(found[name], path) for name in sorted(found)]


def _listing(original: Any, present: Callable[[list[_Entry]], Any]) -> Any:
    @wraps(original)
    def listed(path: Any = None) -> Any:
        entries = None if isinstance(path, bytes) else _ask(_entries, "." if path is None else path)
        return original(path) if entries is None else present(entries)

    return listed


def _in_command(command: Any) -> Any:
    if isinstance(command, list | tuple):
        return [*command[:1], *map(_in_command, command[1:])]
    return _ask(Folder.in_command, command) or command


def _popen(original: Any) -> Any:
    @wraps(original)
    def start(self: Any, args: Any, *rest: Any, **keywords: Any) -> None:
        if keywords.get("cwd") is not None:
            keywords["cwd"] = _place(keywords["cwd"], Access.READ)
        original(self, _in_command(args), *rest, **keywords)

    return start


def _sites() -> Iterator[Site]:
    # Some modules of the standard library keep `open` under a name of their own.
    aliases = [(bz2, "_builtin_open"), (tarfile, "bltn_open")]
    yield from ((home, name, _open) for home, name in [(builtins, "open"), (io, "open"), *aliases])
    yield os, "open", _os_open
    yield os, "scandir", partial(_listing, present=_Listing)
    yield os, "listdir", partial(_listing, present=lambda entries: [one.name for one in entries])
    yield os, "system", lambda original: lambda command: original(_in_command(command))
    yield subprocess.Popen, "__init__", _popen
    for names, access, places in (
        (_READING, Access.READ, (0,)),
        (_CHANGING, Access.CHANGE, (0,)),
        (_MOVING, Access.NATIVE, (0, 1)),
    ):
        stand_in = partial(_with_paths, access=access, places=places)
        yield from ((os, name, stand_in) for name in names if hasattr(os, name))
    for module in _NATIVE_MODULES:
        yield from _native_sites(module)


def _native_sites(name: str) -> Iterator[Site]:
    if (module := sys.modules.get(name)) is None:
        return
    if hasattr(module, _NATIVE.get(name, "")):
        yield module, _NATIVE[name], partial(_with_paths, access=Access.NATIVE)
    second = partial(_with_paths, access=Access.REPLACE, places=(1,))
    if name == "safetensors":
        yield module, "safe_open", partial(_with_paths, access=Access.READ)
        yield module, "serialize_file", second
    if name == "torch.jit" and hasattr(module, "RecursiveScriptModule"):
        yield module.RecursiveScriptModule, "save", second


_PATCH = Patch(_sites)


def _users_modules(entry: str) -> Any:
    """Code is imported from the user's own files, so that its frames name those."""
    real = _ask(Folder.real, entry or ".")
    if real in (None, entry) or (finder := pkgutil.get_importer(real)) is None:
        raise ImportError
    return finder


@cache
def _guard() -> None:
    """Python tells of each file that it opens, even by a way that is not redirected."""

    def refuse(event: str, given: tuple[Any, ...]) -> None:
        if event == "open" and _ask(Folder.is_exposed, given[0], writing=bool(given[2] & _WRITES)):
            raise InputError(
                f"The script opens {given[0]} in a way that cannot be led to a copy. Name that "
                "file by a relative path, or give it as an argument."
            )

    sys.addaudithook(refuse)
