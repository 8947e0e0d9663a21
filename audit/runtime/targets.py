"""Loads the function under audit, gives it its arguments, and words its failures."""

import ast
import difflib
import hashlib
import importlib
import inspect
import json
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from dpaudit.audit.core.errors import AuditError, InputError, TargetError
from dpaudit.audit.core.sources import import_root, is_users

Target = Callable[..., Any]
_FORMS = "Give FILE.py:NAME or package.module:NAME."
_SHOWN_FRAMES = 4
_undo_last_file: list[Callable[[], None]] = []
_loaded: ContextVar[dict[Path, ModuleType] | None] = ContextVar("loaded", default=None)


def load_target(reference: str) -> Target:
    """The callable that `FILE.py:NAME` or `package.module:NAME` names."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise InputError(f"The target {reference!r} names no function. {_FORMS}")
    is_file = place.endswith(".py") or "/" in place or "\\" in place
    module = _load_file(Path(place).expanduser()) if is_file else _load_module(place)
    try:
        target: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{place} has no {name!r}. {_offer(module, name)}") from None
    if not callable(target):
        raise InputError(f"{reference} is a {type(target).__name__}, not a function. {_FORMS}")
    return target  # type: ignore[no-any-return]


@contextmanager
def loaded_together() -> Iterator[None]:
    """Meanwhile the files of one folder are run once, so an attack knows the target's classes."""
    token = _loaded.set({})
    try:
        yield
    finally:
        _loaded.reset(token)


def parse_arguments(pairs: Iterable[str] | None) -> dict[str, Any]:
    """`NAME=VALUE` pairs. A value is a Python or JSON literal, or else text."""
    arguments: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not name.isidentifier():
            raise InputError(f"--arg {pair!r} is not NAME=VALUE. Write, say, --arg epsilon=0.5.")
        if name in arguments:
            raise InputError(f"--arg gives {name} twice. Keep one.")
        arguments[name] = _literal(text)
    return arguments


def bind(target: Target, arguments: Mapping[str, Any] | None) -> Target:
    """`target` with further keyword arguments, refused if it takes no such ones."""
    if not callable(target):
        raise InputError(f"The target must be a function, but is a {type(target).__name__}.")
    if not arguments:
        return target
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return partial(target, **arguments)
    try:
        signature.bind_partial(**arguments)
    except TypeError as error:
        raise InputError(
            f"The target {error}. Its parameters are: {', '.join(signature.parameters)}."
        ) from None
    return partial(target, **arguments)


def unwrapped(target: Any) -> Any:
    """The user's own function or program, under any number of partials."""
    while isinstance(target, partial):
        target = target.func
    return target


def open_parameters(target: Target) -> set[str]:
    """The target's parameters to which the user has given no value, such as `rng`."""
    given, inner = set[str](), target
    while isinstance(inner, partial):
        given, inner = given | set(inner.keywords), inner.func
    try:
        return set(inspect.signature(target).parameters) - given
    except (TypeError, ValueError):
        return set()


def failure(error: BaseException) -> str:
    """The target's own error, and the last lines of its code that led there."""
    frames = [
        f"\n  {frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users(_module_of(frame.f_globals)) and frame.f_globals["__name__"] != "__main__"
    ]
    own = "".join(traceback.format_exception_only(error)).strip()
    return own + "".join(frames[-_SHOWN_FRAMES:])


def _module_of(namespace: Mapping[str, Any]) -> ModuleType | None:
    return sys.modules.get(namespace.get("__name__", ""))


def _literal(text: str) -> Any:
    for parse in (ast.literal_eval, json.loads, _non_finite):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return text


def _non_finite(text: str) -> float | str:
    return float(text) if text in ("inf", "-inf", "nan") else text


def _load_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise InputError(f"There is no file {file}. Check the path of the target.")
    if file.suffix != ".py":
        raise InputError(f"{file} is not a Python file. {_FORMS}")
    file = file.absolute()
    root, loaded = import_root(file), _loaded.get()
    loaded = {} if loaded is None else loaded
    if not any(other.parent == file.parent for other in loaded):
        loaded.clear()
        while _undo_last_file:
            _undo_last_file.pop()()
    if file not in loaded:
        folders = [file.parent, root]
        added = {str(folder) for folder in folders} - set(sys.path)
        _undo_last_file.append(partial(_forget, folders, added, set(sys.modules)))
        with _importing(str(file), folders):
            loaded[file] = _execute(file, root)
    return loaded[file]


def _forget(folders: list[Path], added: set[str], known: set[str]) -> None:
    """Drop what one target imported from beside it: the next may have its own `utils.py`."""
    sys.path[:] = [folder for folder in sys.path if folder not in added]
    for name in set(sys.modules) - known:
        if is_users(module := sys.modules[name]) and hasattr(module, "__file__"):
            top, file = name.partition(".")[0], Path(str(module.__file__))
            if any(file == f / f"{top}.py" or file.is_relative_to(f / top) for f in folders):
                del sys.modules[name]


def _execute(file: Path, root: Path) -> ModuleType:
    source = file.read_bytes()
    # A name of its own, since the file may be called `statistics.py`.
    digest = hashlib.sha256(bytes(file) + source).hexdigest()[:8]
    name = re.sub(r"\W", "_", file.stem) + "_" + digest
    if re.search(rb"^\s*from\s+\.", source, re.MULTILINE):
        name = ".".join([*file.parent.relative_to(root).parts, name])
    spec = spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    # Cached bytecode can miss an edit made within the same second.
    exec(compile(source, str(file), "exec", dont_inherit=True), module.__dict__)
    return module


def _load_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is neither a file nor a module. {_FORMS}")
    with _importing(name, [Path.cwd()]):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"There is no module {name!r}. Install it, or check it. {_FORMS}"
            ) from None


@contextmanager
def _importing(what: str, folders: list[Path]) -> Iterator[None]:
    """The user's folders come first while their code loads, and last afterwards."""
    added = [str(folder) for folder in dict.fromkeys(folders)]
    arguments, sys.argv = sys.argv, [what]
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        raise TargetError(
            f"Loading {what} failed with {failure(error)}\nFix that first. Code that should not "
            'run on import belongs under `if __name__ == "__main__":`.'
        ) from error
    finally:
        sys.argv = arguments
        for folder in added:
            if folder in sys.path:
                sys.path.remove(folder)
            if folder not in sys.path:
                sys.path.append(folder)


def _offer(module: ModuleType, name: str) -> str:
    names = [
        key
        for key, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"It defines: {', '.join(names[:20])}." if names else "It defines no function."


def overflows_a_float(error: OverflowError) -> bool:
    """Python raises this error also for a cast to an integer type, which is within the claim."""
    return re.search("float|range|Result too large", str(error)) is not None
