"""What each of the user's statements names. Nothing here imports NumPy or torch.

All of it only helps to say where a fault lies. No verdict rests on it.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.runtime.script.notebook import notebook_source
from dpaudit.audit.training.watch.hooks import Line

Dotted = tuple[str, ...]
"""A name and its attributes."""
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PICKS_AN_INDEX = ("argmin", "argmax", "argsort", "idxmin", "idxmax", "nanargmin", "nanargmax")
_NORM, _BOUND = re.compile(r"norm$|sqrt|hypot"), re.compile(r"clip|clamp|^min|^max|where")
_CLIP = re.compile(r"clip|clamp|renorm")


@dataclass(frozen=True, eq=False)
class ScriptStatement:
    """A simple one, or the head of a compound one."""

    line: Line
    syntax: ast.stmt
    parents: tuple["ScriptStatement", ...]
    """The compound statements around it in its function, the outermost first."""
    scope: list["ScriptStatement"]
    """All those of its function."""

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """Without the statements below it, unless they share its line."""
        own = (
            child
            for child in ast.iter_child_nodes(self.syntax)
            if not _is_block(child) or getattr(child, "lineno", 0) == self.line[1]
        )
        return [self.syntax, *(node for child in own for node in ast.walk(child))]

    @cached_property
    def reads(self) -> list[Dotted]:
        inner = {id(node.value) for node in self.nodes if isinstance(node, ast.Attribute)}
        loaded = (node for node in self.nodes if id(node) not in inner and not _is_stored(node))
        updated = (node.target for node in self.nodes if isinstance(node, ast.AugAssign))
        return self._dotted([*loaded, *updated])

    @cached_property
    def assigns(self) -> list[Dotted]:
        return self._dotted(filter(_is_stored, self.nodes))

    @cached_property
    def attributes(self) -> set[str]:
        return {node.attr for node in self.nodes if isinstance(node, ast.Attribute)}

    @cached_property
    def calls(self) -> list[tuple[str, ast.Call]]:
        """Each with the last name of its function."""
        found = (node for node in self.nodes if isinstance(node, ast.Call))
        return [(getattr(one.func, "attr", getattr(one.func, "id", "")), one) for one in found]

    @cached_property
    def may_change_objects(self) -> bool:
        stores = (
            node for node in self.nodes if _is_stored(node) and not isinstance(node, ast.Name)
        )
        return bool(self.calls) or isinstance(self.syntax, ast.AugAssign) or any(stores)

    @property
    def is_loop(self) -> bool:
        return isinstance(self.syntax, ast.For | ast.While)

    @property
    def is_branch(self) -> bool:
        return isinstance(self.syntax, ast.If | ast.While | ast.Match)

    @cached_property
    def selects(self) -> bool:
        """Whether it picks the best of several, and not the likeliest class of each record."""
        for name, call in self.calls:
            by_key = any(word.arg == "key" for word in call.keywords)
            has_axis = call.keywords or any(_is_number(one) for one in call.args)
            if by_key or (name in _PICKS_AN_INDEX and not has_axis):
                return True
        return any(isinstance(node, ast.IfExp) for node in self.nodes) and self.compares

    @cached_property
    def compares(self) -> bool:
        """By size."""
        kinds = ast.Lt, ast.LtE, ast.Gt, ast.GtE
        return any(isinstance(node, kinds) for node in self.nodes)

    @cached_property
    def guards(self) -> list["ScriptStatement"]:
        """Those that decide whether it is run."""
        found = list(self.parents)
        for other in self.scope:
            loops = [one for one in other.parents if one.is_loop]
            skips = any(isinstance(node, ast.Break | ast.Continue) for node in other.nodes)
            leaves = any(isinstance(node, ast.Return | ast.Raise) for node in other.nodes)
            if leaves or (skips and loops and loops[-1] in self.parents):
                found += [*other.parents, other]
        return [one for one in dict.fromkeys(found) if one.is_loop or one.is_branch]

    def _dotted(self, nodes: Iterable[ast.AST]) -> list[Dotted]:
        """Without the variables of its comprehensions and lambdas."""
        loops = (node.target for node in self.nodes if isinstance(node, ast.comprehension))
        inner = {node.id for one in loops for node in ast.walk(one) if isinstance(node, ast.Name)}
        inner |= {node.arg for node in self.nodes if isinstance(node, ast.arg)}
        return list(dict.fromkeys(one for one in map(_named, nodes) if one and one[0] not in inner))


def _named(node: ast.AST) -> Dotted:
    if isinstance(node, ast.Attribute):
        return (base := _named(node.value)) and (*base, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _is_number(node: ast.AST) -> bool:
    return isinstance(getattr(node, "operand", node), ast.Constant)


def _is_block(node: ast.AST) -> bool:
    return isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case)


def source_of(file: Path) -> str:
    """Each line of a notebook stands where it does in the file."""
    with suppress(OSError, ValueError, InputError):
        if file.suffix == ".ipynb":
            return notebook_source(file)[0]
        return file.read_text("utf-8-sig", "replace")
    return ""


@cache
def statements_of(file: str) -> dict[int, ScriptStatement]:
    """By each of their lines."""
    found: dict[int, ScriptStatement] = {}

    def visit(
        block: ast.AST, parents: tuple[ScriptStatement, ...], scope: list[ScriptStatement]
    ) -> None:
        for node in filter(_is_block, ast.iter_child_nodes(block)):
            if not isinstance(node, ast.stmt):
                visit(node, parents, scope)
            elif node.lineno not in found:
                scope.append(own := ScriptStatement((file, node.lineno), node, parents, scope))
                ends = (getattr(one, "end_lineno", 0) for one in own.nodes[1:])
                found.update(dict.fromkeys(range(node.lineno, max([node.lineno, *ends]) + 1), own))
                visit(node, *(((), []) if isinstance(node, _SCOPES) else ((*parents, own), scope)))

    with suppress(SyntaxError):
        visit(ast.parse(source_of(Path(file))), (), [])
    return found


def statement_at(line: Line | None) -> ScriptStatement | None:
    return line and statements_of(line[0]).get(line[1])


def clipping_line(lines: Iterable[Line]) -> Line | None:
    """Among those that one step ran, in order: the first that bounds a norm, or else that clips."""
    statements = list(dict.fromkeys(filter(None, map(statement_at, lines))))
    for statement in _with_a_norm(statements):
        if statement.compares or any(_BOUND.search(name) for name, _ in statement.calls):
            return statement.line
    clips = (one for one in statements if any(_CLIP.search(name) for name, _ in one.calls))
    return next((one.line for one in clips), None)


def _with_a_norm(statements: list[ScriptStatement]) -> Iterator[ScriptStatement]:
    norms: set[str] = set()
    for statement in statements:
        takes_one = any(_NORM.search(name) for name, _ in statement.calls)
        takes_one |= any(isinstance(node, ast.Pow) for node in statement.nodes) and any(
            name == "sum" for name, _ in statement.calls
        )
        if takes_one or any(path[0] in norms for path in statement.reads):
            norms |= {path[0] for path in statement.assigns}
            yield statement


def repeating_line(stack: Iterable[Line]) -> Line | None:
    """The outermost loop or comprehension around these calls, which come outermost first."""
    for statement in filter(None, map(statement_at, stack)):
        if loops := [one for one in statement.parents if one.is_loop]:
            return loops[0].line
        if any(isinstance(node, ast.comprehension) for node in statement.nodes):
            return statement.line
    return None
