"""A private copy of the user's files, which is made as far as a script needs it.

The copy of `/a/b` is `ROOT/a/b`. Small files near the script are copied at the start, for code that
opens them out of our sight. Any other file is read where it is, and copied before it is changed.
No link leads out of the copy.
"""

import glob
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import islice

# Each run looks at every copied file, which takes about 5 µs.
_MOST_COPIED, _MOST_LISTED, _LARGEST_COPIED = 200, 2000, 1 << 20
_NO_FILE = re.compile(r"/(proc|sys|dev)/(?!shm(/|$))|\w+://|:memory:|file:|$")
_ABSOLUTE = re.compile(r"""(?<![^\s='"<>(,])/[^\s'"<>|;&(),]+""")
_TEMPORARY = "/temporary"

Stamp = tuple[int, int, int]
Content = bytes | Mapping[str, bytes | os.PathLike[str] | None]
"""Of the private file. For a folder, each file's bytes, a copy to link, or None if it is gone."""


class Access(Enum):
    """What a call does with a path."""

    READ = "read"
    CHANGE = "change"
    REPLACE = "replace"
    """What the file held is lost, so it need not be copied."""
    NATIVE = "native"
    """Native code reads or changes it, or any file below it."""


class Folder:
    """One process's copy.

    Args:
        root: An empty folder that only this user can read.
        data: The private file, which is never copied. Each run is given its content.
        homes: The folders that the script belongs to, the nearest first.
        named: Files that it is known to use.
    """

    def __init__(self, root: str, data: str, homes: Iterable[str], named: Iterable[str]) -> None:
        self.root, self.data = os.path.realpath(root), os.path.realpath(data)
        self.temporary = self.root + _TEMPORARY
        self.data_was_opened = False
        self._homes = list(dict.fromkeys(map(os.path.realpath, homes)))
        self._resolved: Callable[[str], str] = lru_cache(maxsize=4096)(os.path.realpath)
        self._copied: dict[str, Stamp | None] = {}
        """Paths for which the copy alone counts, with the stamp of each unchanged file."""
        near = islice(filter(_is_small, islice(_below(self._homes), _MOST_LISTED)), _MOST_COPIED)
        self._always = [*self._homes, *(entry.path for entry in near), *named]
        self._folders: set[str] = set()
        # A short name, such as /data, is as likely to be the end of some longer path.
        long = "|".join(re.escape(home) for home in self._homes if home.count("/") > 1)
        self._home = re.compile(rf"(?<![\w./~}}-])(?:{long or '(?!)'})(?![\w.-])")

    def prepare(self, content: Content | None) -> None:
        """Get ready for a run. Without `content`, a folder stands in the private file's place."""
        for path in self._always:
            if path not in self._copied:
                with suppress(OSError):
                    self._copy(path)
        self._copy(os.path.dirname(self.data))
        self._folders = self._folders or {p for p, stamp in self._copied.items() if stamp is None}
        os.makedirs(self.temporary, exist_ok=True)
        self.data_was_opened = False
        self._copied[self.data] = None
        if content is None:
            os.mkdir(self.root + self.data)
            return
        if isinstance(content, bytes):
            self._put(self.data, content)
            if os.path.exists(self.data):  # A run may have no private file.
                shutil.copystat(self.data, self.root + self.data)
            self._copied[self.data] = _stamp(os.lstat(self.root + self.data))
            return
        for name, source in content.items():
            self._put(os.path.join(self.data, name), source)

    def _put(self, real: str, source: bytes | os.PathLike[str] | None) -> None:
        copy = self.root + real
        self._copied[real] = None
        if source is None:
            return
        if (folder := os.path.dirname(real)) not in self._folders:
            os.makedirs(self.root + folder, exist_ok=True)
            self._folders.add(folder)
        if isinstance(source, bytes):
            with open(copy, "wb") as stream:
                stream.write(source)
        else:
            os.link(source, copy)
        self._copied[real] = _stamp(os.lstat(copy))

    def is_private(self, real: str) -> bool:
        """Whether this is the private file, or lies in the private folder."""
        return real == self.data or real.startswith(f"{self.data}/")

    def collect(self, wanted: Callable[[str], bool]) -> dict[str, bytes]:
        """The `wanted` files that the run wrote, by their real paths. All that it did is undone."""
        written: dict[str, bytes] = {}
        before, self._copied = self._copied, {}

        def undo(folder: str) -> None:
            for entry in list(os.scandir(folder)):
                real = entry.path.removeprefix(self.root)
                if entry.is_dir(follow_symlinks=False):
                    undo(entry.path)
                    if real in self._folders or os.listdir(entry.path):
                        self._copied[real] = None
                    else:
                        os.rmdir(entry.path)
                    continue
                changed = _stamp(entry.stat(follow_symlinks=False)) != before.get(real)
                if changed and entry.is_file() and wanted(real):
                    with open(entry.path, "rb") as stream:
                        written[real] = stream.read()
                if changed or self.is_private(real):
                    os.unlink(entry.path)
                else:
                    self._copied[real] = before[real]

        undo(self.root)
        return written

    def real(self, path: str) -> str:
        """The user's path that `path` stands for."""
        whole = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        return self._resolved(whole.removeprefix(self.root) or "/")

    def place(self, path: str, access: Access) -> str:
        """The path that a call should use."""
        if _NO_FILE.match(path) or _NO_FILE.match(real := self.real(path)):
            return path
        if real not in self._copied:
            if os.path.isdir(real):
                self._copy(real)
            elif access is Access.READ and os.path.exists(real):
                # Another process of the script may have written it.
                return self.root + real if os.path.exists(self.root + real) else real
            elif access is Access.REPLACE:
                self._copy(os.path.dirname(real))
                self._copied[real] = None
            elif access is not Access.READ:
                self._copy(real)
        if access is Access.NATIVE:
            self._copy_matches(real)
        return self.root + real + "/" * path.endswith("/")

    def not_copied(self, folder: str) -> list[os.DirEntry[str]]:
        """What the user's folder holds beyond its copy."""
        with suppress(OSError), os.scandir(self.real(folder)) as entries:
            return [entry for entry in entries if entry.path not in self._copied]
        return []

    def near_script(self, text: str) -> str:
        """`text`, with each absolute path that leads into a home now leading into its copy."""
        return self._home.sub(lambda home: self.root + home[0], text)

    def in_command(self, text: str) -> str:
        """The same for any absolute path in a word or a line for another program."""

        def moved(path: str) -> str:
            real = self.real(path)
            is_program = os.path.isfile(real) and os.access(real, os.X_OK) and real != self.data
            if is_program or real.count("/") < 2 or not os.path.isdir(os.path.dirname(real)):
                return path
            return self.place(path, Access.CHANGE)

        if os.path.isabs(text) and os.path.isdir(os.path.dirname(self.real(text))):
            return moved(text)
        return _ABSOLUTE.sub(lambda path: moved(path[0]), text)

    def is_exposed(self, path: str, *, writing: bool) -> bool:
        """Whether opening `path` as it is would change the user's file, or read the private one."""
        whole = os.path.abspath(path)
        if whole.startswith(self.root) or _NO_FILE.match(whole):
            return False
        return writing or self.is_private(self.real(whole))

    def _copy_matches(self, pattern: str) -> None:
        """Native code may take a pattern or a folder for all the files that it covers."""
        for real in glob.glob(pattern, recursive=True):
            self._copy(real)
            if not any(f"{home}/".startswith(f"{real.rstrip('/')}/") for home in self._homes):
                for entry in _below([real]):
                    self._copy(entry.path)

    def _copy(self, real: str) -> None:
        if real in self._copied or (self.is_private(real) and not os.path.isdir(real)):
            return
        if (parent := os.path.dirname(real)) != real:
            self._copy(parent)
        copy = self.root + real
        if os.path.lexists(copy) and not os.path.isdir(copy):
            return
        if os.path.islink(real):
            self._copy(target := self._resolved(real))
            os.symlink(self.root + target, copy)
            self._copied[real] = _stamp(os.lstat(copy))
        elif os.path.isdir(real):
            os.makedirs(copy, exist_ok=True)
            self._copied[real] = None
        elif os.path.isfile(real):
            shutil.copy2(real, copy)
            self._copied[real] = _stamp(os.lstat(copy))


def _stamp(status: os.stat_result) -> Stamp:
    """A copy keeps the time of its original, so any write changes this."""
    return status.st_mtime_ns, status.st_size, status.st_ino


def _is_small(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir() or entry.stat().st_size <= _LARGEST_COPIED
    return False


def _below(folders: Iterable[str]) -> Iterator[os.DirEntry[str]]:
    """The nearest first, without hidden folders, caches and environments."""
    waiting = deque(folders)
    while waiting:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield entry
                elif not _is_tooling(entry):
                    yield entry
                    waiting.append(entry.path)


def _is_tooling(folder: os.DirEntry[str]) -> bool:
    marks = (os.path.join(folder.path, name) for name in ("pyvenv.cfg", "conda-meta"))
    named = folder.name.startswith((".", "dpaudit-", "__pycache__", "node_modules"))
    return named or any(map(os.path.exists, marks))
