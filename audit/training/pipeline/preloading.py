"""Imports the script's libraries once, in the process of which each run is a fork."""

import ast
import gc
import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from dpaudit.audit.core.sources import syntax_nodes
from dpaudit.audit.runtime.script.program import Program

_CHANGES_ENVIRONMENT = re.compile(r"environ(\[.*\] \S?= |\.(setdefault|update)\()|putenv\(")


def import_libraries(program: Program) -> None:
    """They may read the environment as they load, so it is set as the script would have it."""
    files = {name: file for file, name in program.own_modules}
    trees: dict[str, Any] = {
        name: tree for name, file in files.items() for tree in syntax_nodes(file)[:1]
    }
    statements = list(_in_order(ast.parse(program.source), trees))
    statements += [statement for tree in trees.values() for statement in tree.body]
    unknown = any(_changes_environment(one) and not _is_constant(one) for one in statements)
    own = {name.partition(".")[0] for name in files}
    scope: dict[str, Any] = {}
    with _loading(), ExitStack() as undoing:
        for statement in statements:
            if names := _names(statement):
                if own.isdisjoint(name.partition(".")[0] for name in names):
                    _run(statement, scope)
            elif _changes_environment(statement) and _is_constant(statement):
                before = dict(os.environ)
                _run(statement, scope)
                for name, _ in os.environ.items() - before.items():
                    undoing.callback(_restore, name, before.get(name))
            elif unknown and (_changes_environment(statement) or type(statement) is not ast.Expr):
                return


def import_parts(names: Iterable[str]) -> None:
    """Those parts of the libraries here that the first run went on to load."""
    with _loading():
        for name in names:
            if name.partition(".")[0] in sys.modules and "__main__" not in name:
                with suppress(Exception):
                    importlib.import_module(name)


@contextmanager
def _loading() -> Iterator[None]:
    """Imports leave little garbage, and the search for it is a fifth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run(statement: ast.stmt, scope: dict[str, Any]) -> None:
    with suppress(Exception):  # The script's own statement will say so.
        exec(ast.unparse(statement), scope)


def _restore(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    os.environ.update({} if value is None else {name: value})


def _in_order(tree: ast.Module, own: dict[str, ast.Module]) -> Iterator[ast.stmt]:
    """Top-level statements, with those of each of the user's modules where it is first imported."""
    for statement in tree.body:
        for name in _names(statement):
            if name in own:
                yield from _in_order(own.pop(name), own)
        yield statement


def _names(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return []
    return [getattr(statement, "module", None) or alias.name for alias in statement.names]


def _changes_environment(statement: ast.stmt) -> bool:
    return bool(_CHANGES_ENVIRONMENT.search(ast.unparse(statement)))


def _is_constant(statement: ast.stmt) -> bool:
    """As in `os.environ["NAME"] = "value"`."""
    nodes = list(ast.walk(statement))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    calls = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    is_plain = isinstance(statement, ast.Assign | ast.Expr) and names <= {"os", "environ"}
    return is_plain and all("environ." in call for call in calls)
