"""Runs a script, a module or a notebook as `__main__`, and leaves this process as it was."""

import ast
import atexit
import linecache
import logging
import os
import runpy
import signal
import sys
import tokenize
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

import numpy as np

from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.core.sources import imported_files, is_users
from dpaudit.audit.runtime.patching import replaced
from dpaudit.audit.runtime.script.notebook import notebook_source

Redirect = Callable[[str], str]
"""Changes the paths in a text."""


@dataclass(frozen=True)
class Program:
    """What `python FILE`, `python -m MODULE` or Jupyter would run."""

    file: Path
    source: str
    module: str | None
    imports_from: Path
    """The first entry of `sys.path`."""
    own_modules: tuple[tuple[Path, str], ...]
    """The user's files that it imports, with their names."""
    shown: frozenset[int] = frozenset()
    """The lines of a notebook whose value is printed."""

    @classmethod
    def of(cls, path: str | Path | None, module: str | None = None) -> Self:
        if (path is None) == (module is None):
            raise InputError(
                "Give exactly one thing to run: SCRIPT.py, NOTEBOOK.ipynb or -m MODULE."
            )
        file = _module_file(module) if module else Path(str(path)).expanduser().resolve()
        if not file.is_file():
            raise InputError(f"There is no file {path}. Check the path of the script.")
        try:
            source, shown = notebook_source(file) if file.suffix == ".ipynb" else (_text(file), ())
            ast.parse(source, str(file))
        except (SyntaxError, UnicodeError) as error:
            raise InputError(f"{path or module} is not a Python script: {error}") from None
        own = tuple(imported_files(file).items())
        return cls(
            file, source, module, Path.cwd() if module else file.parent, own, frozenset(shown)
        )

    @property
    def files(self) -> list[Path]:
        return [self.file, *(file for file, _ in self.own_modules)]

    def run(self, arguments: Sequence[str], redirect: Redirect = str) -> None:
        """Raises what the script raises, and `SystemExit` only for a status other than 0.

        `redirect` changes `__file__` and the script's strings. Its frames name the user's file.
        """
        main = ModuleType("__main__")
        with ExitStack() as stack:
            stack.enter_context(replaced(sys, "argv", [redirect(str(self.file)), *arguments]))
            stack.enter_context(replaced(sys, "path", [str(self.imports_from), *sys.path]))
            stack.enter_context(replaced(sys, "dont_write_bytecode", True))
            stack.enter_context(_own_modules_afresh(main, {name for _, name in self.own_modules}))
            stack.enter_context(_settings_restored())
            stack.enter_context(_exit_handlers_run())
            try:
                with interrupts(held=False):
                    self._execute(main, redirect)
            except SystemExit as stop:
                if stop.code not in (None, 0):
                    raise

    def load(self, module: ModuleType, redirect: Redirect = str) -> None:
        """Under that module's name, as a spawned process imports its parent's script."""
        self._execute(module, redirect)

    def _execute(self, main: ModuleType, redirect: Redirect) -> None:
        if self.module:
            runpy.run_module(self.module, run_name="__main__", alter_sys=True)
            return
        name = str(self.file)
        if self.file.suffix == ".ipynb":
            linecache.cache[name] = 0, None, self.source.splitlines(keepends=True), name
            vars(main).update(display=_display, get_ipython=_Shell)
        else:
            main.__file__ = redirect(name)
        exec(_compiled(self, redirect), vars(main))


@contextmanager
def interrupts(*, held: bool) -> Iterator[None]:
    """The time limit may stop the script at any line, but not the tidying up after it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK if held else signal.SIG_UNBLOCK, {signal.SIGINT})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _text(file: Path) -> str:
    with tokenize.open(file) as stream:
        return stream.read()


def _module_file(name: str) -> Path:
    """Found without importing the packages above it, which would run the user's code."""
    folders, spec = [str(Path.cwd()), *sys.path], None
    for part in [*name.split("."), "__main__"]:
        if not folders:
            break
        if (spec := PathFinder.find_spec(part, folders)) is None:
            raise InputError(f"There is no module {name!r} that can be run. Check its name.")
        inside = (Path(folder, part) for folder in folders)
        is_package = spec.submodule_search_locations is not None
        folders = [str(folder) for folder in inside if is_package and folder.is_dir()]
    assert spec is not None
    return Path(str(spec.origin))


@lru_cache(maxsize=8)
def _compiled(program: Program, redirect: Redirect) -> CodeType:
    tree = ast.parse(program.source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = redirect(node.value)
    for node in tree.body:
        if isinstance(node, ast.Expr) and node.lineno in program.shown:
            node.value = ast.Call(ast.Name("display", ast.Load()), [node.value], [])
    return compile(ast.fix_missing_locations(tree), str(program.file), "exec", dont_inherit=True)


def _display(*values: Any, **_: Any) -> None:
    for value in values:
        if value is not None:
            print(repr(value))


class _Shell:
    """What `get_ipython()` gives, for the magics that only set up the display."""

    def run_line_magic(self, name: str, line: str) -> None:
        if name not in ("matplotlib", "config", "load_ext", "autoreload"):
            raise TargetError(f"Write run_line_magic({name!r}, …) as %{name}, or in Python.")


@contextmanager
def _own_modules_afresh(main: ModuleType, names: set[str]) -> Iterator[None]:
    """Libraries stay imported. The user's modules go, and so does the caller's copy meanwhile."""
    taken = [name for name in names if is_users(sys.modules.get(name))]
    hidden = {name: sys.modules.pop(name) for name in [*taken, "__main__"]}
    before = set(sys.modules)
    sys.modules["__main__"] = main
    try:
        yield
    finally:
        new = {name: sys.modules[name] for name in sys.modules.keys() - before}
        own = {name for name, module in new.items() if is_users(module)}
        # A folder with no __init__.py would keep its old modules as attributes.
        above = {name.rsplit(".", up)[0] for name in own for up in range(name.count(".") + 1)}
        for name in own | {n for n in above & new.keys() if not vars(new[n]).get("__file__")}:
            del sys.modules[name]
        sys.modules.update(hidden)


@contextmanager
def _settings_restored() -> Iterator[None]:
    """What a script sets up once would otherwise pile up, or point at the last run's files."""
    environment = dict(os.environ)
    root = logging.getLogger()
    handlers = {logger: list(logger.handlers) for logger in _loggers()}
    try:
        os.environ["MPLBACKEND"] = "agg"  # A window would wait for someone to close it.
        with (
            warnings.catch_warnings(),
            np.errstate(),
            replaced(root, "handlers", []),
            replaced(root, "level", logging.WARNING),
        ):
            try:
                yield
            finally:
                for logger in _loggers():
                    for handler in set(logger.handlers) - set(handlers.get(logger, ())):
                        if isinstance(handler, logging.StreamHandler):
                            logger.removeHandler(handler)
                            handler.close()
    finally:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")
        now = dict(os.environ)
        for name in now.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - now.items())


def _loggers() -> list[logging.Logger]:
    named = list(logging.Logger.manager.loggerDict.values())
    return [logging.getLogger(), *(one for one in named if isinstance(one, logging.Logger))]


@contextmanager
def _exit_handlers_run() -> Iterator[None]:
    """The script's own run when it ends, and a library's when this process does."""
    register = atexit.register
    with ExitStack() as handlers:

        def noted(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if is_users(sys.modules.get(caller)):
                return handlers.callback(function, *args, **keywords)
            return register(function, *args, **keywords)

        with replaced(atexit, "register", noted):
            yield
