"""Finds the user's own source files, as opposed to those of installed libraries."""

import ast
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType

_MOST_FILES = 1000


def is_users(module: ModuleType | None) -> bool:
    """Whether the module is the user's: a file outside the libraries, or a notebook."""
    namespace = getattr(module, "__dict__", {})
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(name, str) or name.partition(".")[0] == "dpaudit":
        return False
    if not isinstance(file, str):
        return name == "__main__"
    return file.endswith(".py") and not _in_library(file)


def imported_files(file: Path) -> dict[Path, str]:
    """The user's files that `file` imports, at any depth, each with its module name.

    It reads the source, so it also finds imports inside functions.
    """
    file = file.absolute()
    roots = [file.parent, import_root(file), *map(Path, sys.path)]
    roots = [root.absolute() for root in dict.fromkeys(roots)]
    roots = [root for root in roots if not _in_library(f"{root}{os.sep}")]
    found: dict[Path, str] = {}
    waiting = [file]
    while waiting and len(found) < _MOST_FILES:
        for name in _imported_names(waiting.pop()):
            path = _locate(name, roots)
            if path is not None and path != file and path not in found:
                found[path] = name
                waiting.append(path)
    return found


def import_root(file: Path) -> Path:
    """The folder from which `file` is imported: the nearest one above it that is no package."""
    return next(
        (folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent
    )


def syntax_nodes(file: Path) -> tuple[ast.AST, ...]:
    """Every node of a Python file. One that cannot be read has none."""
    try:
        return _parsed(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ()


@lru_cache(maxsize=64)  # One audit asks for the same few files several times.
def _parsed(source: bytes) -> tuple[ast.AST, ...]:
    return tuple(ast.walk(ast.parse(source)))


def _imported_names(file: Path) -> Iterator[str]:
    package = file.parent.relative_to(import_root(file)).parts
    for node in syntax_nodes(file):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _with_parents(alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = [*base, *(node.module.split(".") if node.module else ())]
            for alias in node.names:
                yield from _with_parents([*module, alias.name])


def _with_parents(parts: list[str]) -> Iterator[str]:
    if parts[0] != "dpaudit" and parts[0] not in sys.stdlib_module_names:
        yield from (".".join(parts[: length + 1]) for length in range(len(parts)))


def _locate(name: str, roots: Iterable[Path]) -> Path | None:
    relative = name.replace(".", "/")
    candidates = (root / (relative + end) for root in roots for end in ("/__init__.py", ".py"))
    return next((one for one in candidates if one.is_file() and not _in_library(str(one))), None)


def _in_library(path: str) -> bool:
    return path.startswith(_library_folders(tuple(map(str, sys.path))))


@cache
def _library_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """This Python's own, and others on the path, as from PYTHONPATH or `pip --target`."""
    paths = sysconfig.get_paths()
    folders = [paths[kind] for kind in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    others = [Path(one).absolute() for one in search_path if str(Path(one)) not in folders]
    folders += [package for folder in others for package in _installed_in(folder)]
    return tuple(str(Path(folder, "x"))[:-1] for folder in folders)


@cache
def _installed_in(folder: Path) -> list[str]:
    """Such a folder may hold the user's code too, so only what pip put there counts."""
    names: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD"):
        with suppress(OSError):
            lines = record.read_text(errors="replace").splitlines()
            names |= {line.partition("/")[0] for line in lines if "/" in line}
    return [str(folder / name) for name in names - {"", ".."}]
