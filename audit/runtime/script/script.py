"""Runs a script on a table, in the calling process, so that a tracer and workers can reach it."""

import io
import os
import re
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, Self

import numpy as np

from dpaudit.audit.core.errors import AuditError, InputError, TargetError
from dpaudit.audit.core.location import located_from
from dpaudit.audit.runtime.patching import replaced
from dpaudit.audit.runtime.script.folder import Content, Folder
from dpaudit.audit.runtime.script.incidental import Incidental
from dpaudit.audit.runtime.script.outputs import Header, Reader, label_columns
from dpaudit.audit.runtime.script.program import Program, interrupts
from dpaudit.audit.runtime.script.redirection import redirected
from dpaudit.audit.runtime.seeding import preserved_random_state, reseed

STANDARD_OUTPUT = "-"
_CACHES = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR")
_SHOWN_FRAMES, _SHOWN_CHARACTERS = 4, 2000
# A process has one working folder and one standard output.
_ONE_RUN = threading.RLock()
_folders: dict[tuple[Path, int], Folder] = {}


class DataFile(Protocol):
    """The private file."""

    @property
    def path(self) -> Path: ...

    def content(self, table: Any, /) -> bytes:
        """The file as it would be with the rows of `table`."""


@dataclass(frozen=True)
class Run:
    """What one run left, with standard output as the file `-`."""

    files: dict[str, bytes]
    paths: list[str]
    reader: Reader
    opened_data: bool


@dataclass(frozen=True)
class Stage:
    """A run whose files are diverted, and whose script is yet to start."""

    program: Program
    arguments: list[str]
    folder: Folder
    incidental: Incidental

    def run(self) -> None:
        self.program.run(self.arguments, self.folder.near_script)

    def load(self, module: ModuleType) -> None:
        self.program.load(module, self.folder.near_script)


@dataclass(frozen=True, eq=False)
class Script:
    """Called with a table, it returns what the script releases when the private file holds that."""

    program: Program
    data: DataFile
    arguments: tuple[str, ...]
    released: tuple[str, ...]
    """The paths, folders or patterns that are published. With none, all outputs are."""
    called_in: Path
    runs_in: Path
    copies: Path
    """Where each process keeps its copy of the user's files."""
    steady: frozenset[str] = frozenset()
    """The outputs that keep their names from run to run."""
    labels: Mapping[Header, int] = field(default_factory=dict)
    entropy: np.random.PCG64 = field(default_factory=np.random.PCG64)
    """Seeds NumPy's generators that are given no seed, so that an audit's seed repeats it."""
    root: Path | None = None
    """Where the copy lies, for runs in several processes that must see the same paths."""
    clock_start: int = 0
    """What the script's clock starts at, if not the true time."""

    def __call__(self, table: Any) -> dict[str, Any]:
        run = self.run(self.data.content(table))
        outputs: dict[str, Any] = {}
        for name, content in sorted(run.files.items()):
            output = run.reader.read(name, content)
            if name in self.steady:
                outputs["printed" if name == STANDARD_OUTPUT else name] = output
            else:
                outputs.setdefault("other files", []).append((name, output))
        return outputs

    @property
    def command(self) -> list[str]:
        """The files that hold its code."""
        return list(map(str, self.program.files))

    def run(self, content: Content | None, start: Callable[[Stage], object] = Stage.run) -> Run:
        """One run with `content` in the private file. Nothing that it writes stays on the disk.

        `start` runs the script, once all is set for it.
        """
        with _ONE_RUN, interrupts(held=True):
            folder, incidental = self._folder(), Incidental(self.clock_start)
            try:
                folder.prepare(content)
                printed = self._execute(folder, incidental, start)
            finally:
                written = folder.collect(self._is_released)

        def tidy(text: str) -> str:
            return incidental.removed_from(text.replace(folder.root, ""))

        prints = not self.released or STANDARD_OUTPUT in self.released
        files = {STANDARD_OUTPUT: printed} if prints else {}
        for path, saved in sorted(written.items()):
            name = re.sub(rf"(?<!\d){os.getpid()}(?!\d)", "0", tidy(self._name(path)))
            while name in files:
                name = f"+{name}"
            files[name] = saved
        return Run(files, list(written), Reader(tidy, self.labels), folder.data_was_opened)

    def _execute(
        self, folder: Folder, incidental: Incidental, start: Callable[[Stage], object]
    ) -> bytes:
        arguments = list(map(folder.in_command, self.arguments))
        with tempfile.TemporaryFile("a+b", dir=self._own_copies) as printed:
            with (
                _printing_to(printed.fileno()),
                located_from(self.called_in),
                chdir(folder.root + str(self.runs_in)),
                replaced(np.random.bit_generator, "randbits", self._random_bits),
                incidental.applied(folder.temporary),
                redirected(folder),
            ):
                start(Stage(self.program, arguments, folder, incidental))
            printed.seek(0)
            return printed.read()

    def _random_bits(self, bits: int) -> int:
        return int.from_bytes(self.entropy.random_raw(bits // 64 + 1).tobytes()) % (1 << bits)

    @property
    def _own_copies(self) -> Path | None:
        """A worker on another machine has no such folder."""
        return self.copies if self.copies.is_dir() else None

    def _folder(self) -> Folder:
        if (key := (self.copies, os.getpid())) not in _folders:
            files = [file for file in self.program.files if file.is_file()]
            homes = self.program.imports_from, self.called_in, self.data.path.parent
            root = str(self.root or tempfile.mkdtemp(prefix="dpaudit-", dir=self._own_copies))
            named = [*files, self.data.path]
            _folders[key] = Folder(root, str(self.data.path), map(str, homes), map(str, named))
        return _folders[key]

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self.runs_in}/")

    def _is_released(self, path: str) -> bool:
        if not self.released:
            return not path.startswith(self._caches)
        return any(self._covers(pattern, path) for pattern in self.released)

    def _covers(self, pattern: str, path: str) -> bool:
        """Whether a value of --output names this file, or a folder above it."""
        starts = self.called_in, self.runs_in
        places = {str((start / Path(pattern).expanduser()).resolve()) for start in starts}
        return any(
            path == place or path.startswith(f"{place}/") or fnmatchcase(path, place)
            for place in places
        )

    @cached_property
    def _caches(self) -> tuple[str, ...]:
        """Where libraries keep files of their own, unless the script lives there."""
        usual = ["~/.cache", "~/.config", "~/.matplotlib", "~/Library/Caches"]
        named = filter(None, [*usual, *map(os.environ.get, _CACHES)])
        folders = (Path(name).expanduser().resolve() for name in named)
        return tuple(f"{one}/" for one in folders if not self.runs_in.is_relative_to(one))

    @preserved_random_state()
    def checked(self) -> Self:
        """Tried on the user's own file, and fitted to the outputs that it gives there."""
        reseed(self, np.random.SeedSequence(0))  # Every audit must read the outputs alike.
        content, problems = self.data.path.read_bytes(), []
        for folder in dict.fromkeys([self.called_in, self.program.imports_from]):
            script = replace(self, runs_in=folder)
            try:
                first = script._first_run(content)
            except AuditError as problem:
                problems.append(problem)
                continue
            second = script._run_own(content)
            for run in (first, second):
                for name, saved in run.files.items():
                    run.reader.read(name, saved)
            steady = frozenset(first.files.keys() & second.files.keys())
            return replace(script, steady=steady, labels=label_columns(first.reader, second.reader))
        # A file that is not found says only that the folder was the wrong one.
        raise min(problems, key=lambda problem: isinstance(problem.__cause__, FileNotFoundError))

    def _first_run(self, content: bytes) -> Run:
        run = self._run_own(content)
        if not run.opened_data and self._runs_without_data():
            raise InputError(
                f"The script never reads {self.data.path}, so its outputs say nothing of that "
                "file. Check --data, and the script's arguments after `--`."
            )
        for pattern in self.released:
            if pattern != STANDARD_OUTPUT and not any(self._covers(pattern, p) for p in run.paths):
                raise InputError(f"The script does not write {pattern}. Check --output.")
        if not any(run.files.values()):
            raise InputError(
                "The script prints nothing and writes no file, so there is no release to audit. "
                "Check --output, and its arguments after `--`."
            )
        return run

    def _runs_without_data(self) -> bool:
        """Native code opens files out of our sight, but it cannot read a folder as one."""
        with suppress(Exception, SystemExit), replaced(sys, "stderr", io.StringIO()):
            self.run(None)
            return True
        return False

    def _run_own(self, content: bytes) -> Run:
        errors = io.StringIO()
        try:
            with replaced(sys, "stderr", errors):
                return self.run(content)
        except AuditError:
            raise
        except (Exception, SystemExit) as error:
            said = errors.getvalue()[-_SHOWN_CHARACTERS:] * isinstance(error, SystemExit)
            words = f"{self._failure(error)}\n{said}".replace(self._folder().root, "")
            raise TargetError(
                f"The script fails on your own data with {words}"
                "Fix that first, or check --data and the script's arguments after `--`."
            ) from error

    def _failure(self, error: BaseException) -> str:
        frames = [
            f"\n  {frame.filename}, line {frame.lineno}: {frame.line}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename in self.command
        ]
        own = "".join(traceback.format_exception_only(error)).strip()
        return own + "".join(frames[-_SHOWN_FRAMES:])


@contextmanager
def open_script(
    program: Program, data: DataFile, arguments: Sequence[str] = (), released: Sequence[str] = ()
) -> Iterator[Script]:
    """Call `checked` on it first. Every copy of the user's files is deleted at the end."""
    with tempfile.TemporaryDirectory(prefix="dpaudit-", ignore_cleanup_errors=True) as name:
        here, copies = Path.cwd().resolve(), Path(name)
        words, paths = tuple(map(str, arguments)), tuple(map(str, released))
        script = Script(program, data, words, paths, here, here, copies)
        try:
            yield script
        finally:
            _folders.pop((copies, os.getpid()), None)


@contextmanager
def _printing_to(descriptor: int) -> Iterator[None]:
    """Also what native code and other programs print."""
    with ExitStack() as stack:
        stack.callback(os.close, before := os.dup(1))
        stack.callback(os.dup2, before, 1)
        os.dup2(descriptor, 1)
        stream = stack.enter_context(open(1, "w", 1, "utf-8", "backslashreplace", closefd=False))
        for name in ("stdout", "__stdout__"):
            stack.enter_context(replaced(sys, name, stream))
        stack.enter_context(replaced(sys, "stdin", io.StringIO()))
        yield
