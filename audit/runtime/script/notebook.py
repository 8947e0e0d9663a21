"""Turns a Jupyter notebook into Python that does what its cells do."""

import ast
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.notebooks import code_cells

_MAGIC = re.compile(r"(\s*)(?:(\w+)\s*=\s*)?(!|%\w+|\?|[\w.]+\?\??\s*$)(.*)")
_INSTALLS = re.compile(r"(\S*python\S* -m |\{sys.executable\} -m |uv )?(pip3?|conda|mamba|apt\S*) ")
_TIMERS = ("time", "timeit", "prun")
_ONLY_SHOWN = ("html", "markdown", "latex", "javascript", "js", "svg")
_SHELL = "__import__('subprocess')"
_OS = "__import__('os')"


def notebook_source(path: Path) -> tuple[str, set[int]]:
    """The code, each cell at its line of the file, and the lines whose value Jupyter shows."""
    lines: list[str] = []
    shown = set()
    for cell in code_cells(path):
        lines += [""] * (cell.start - 1 - len(lines))
        try:
            own, tree = _as_python(cell.source)
        except SyntaxError as error:
            raise InputError(f"{path}, cell {cell.number}, cannot be run: {error}") from None
        quiet = cell.source.startswith("%%capture") or "".join(own).rstrip().endswith(";")
        if tree.body and isinstance(tree.body[-1], ast.Expr) and not quiet:
            shown.add(len(lines) + tree.body[-1].lineno)
        lines += own
    return "\n".join(lines), shown


def _as_python(cell: str) -> tuple[list[str], ast.Module]:
    """A line is taken for a magic only where Python rejects it, so strings stay as they are."""
    lines = list(_without_cell_magic(cell))
    while True:
        try:
            return lines, ast.parse("\n".join(lines))
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines)) - 1
            if not (magic := _MAGIC.fullmatch(lines[at])):
                raise
            indent, name, kind, rest = magic.groups()
            lines[at] = indent + _statement(kind.lstrip("%"), rest.strip(), name)


def _without_cell_magic(cell: str) -> Iterator[str]:
    first, _, body = cell.partition("\n")
    if not first.startswith("%%"):
        yield from cell.split("\n")
        return
    kind, *words = shlex.split(first[2:]) or [""]
    if kind in _TIMERS:
        yield from ["", *body.split("\n")]
    elif kind == "capture":
        yield "with __import__('contextlib').redirect_stdout(__import__('io').StringIO()):"
        yield from (f" {line}" for line in [*body.split("\n"), "pass"])
    elif kind in ("bash", "sh"):
        yield f"_ = {_SHELL}.run([{kind!r}, '-c', {body!r}], check=True)"
    elif kind == "writefile" and words:
        yield f"with open({words[-1]!r}, {'a' if '-a' in words else 'w'!r}) as _: _.write({body!r})"
    elif kind not in _ONLY_SHOWN:
        raise SyntaxError(f"%%{kind} is not supported. Write that cell in Python.")


def _statement(kind: str, rest: str, name: str | None) -> str:
    if kind in _TIMERS:
        return f"{name} = " * bool(name) + re.sub(r"^(-\w ?\d* )+", "", rest)
    if kind == "!" and not _INSTALLS.match(rest):
        parts = re.split(r"\{(\w+)\}", re.sub(r"\$(\w+)", r"{\1}", rest))
        joined = " + ".join(
            f"str(globals().get({part!r}, {'$' + part!r}))" if odd % 2 else repr(part)
            for odd, part in enumerate(parts)
        )
        if name:
            return f"{name} = {_SHELL}.getoutput({joined}).splitlines()"
        return f"_ = {_SHELL}.run({joined}, shell=True)"
    if kind == "cd":
        return f"{_OS}.chdir({_OS}.path.expanduser({shlex.split(rest or '~')[-1]!r}))"
    if kind == "env" and (setting := re.fullmatch(r"(\w+)[= ]\s*(.*)", rest)):
        return f"{_OS}.environ[{setting[1]!r}] = {setting[2]!r}"
    if kind == "run" and rest:
        file = next(word for word in shlex.split(rest) if not word.startswith("-"))
        return f"globals().update(__import__('runpy').run_path({file!r}, run_name='__main__'))"
    return "pass"  # Help, installing, and settings of the display.
