"""What a report records of how it was made: parameters, versions and hashes."""

import hashlib
import inspect
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from dpaudit.audit.core.sources import imported_files
from dpaudit.audit.core.strict_json import to_plain

# Module, then distribution. Those outside the core are recorded where they are in use.
_LIBRARIES = {
    "dpaudit": "dpaudit",
    "numpy": "numpy",
    "scipy": "scipy",
    "pandas": "pandas",
    "sklearn": "scikit-learn",
    "torch": "torch",
    "opacus": "opacus",
    "diffprivlib": "diffprivlib",
    "opendp": "opendp",
    "pydp": "python-dp",
    "lightning": "lightning",
    "transformers": "transformers",
}
_CORE = ("dpaudit", "numpy", "scipy", "pandas", "sklearn", "torch", "opacus")
_NAME = re.compile(r"-{0,2}[A-Za-z_][\w-]*=|--[A-Za-z][A-Za-z_-]*$")
_SETTINGS = (bool, int, float, str)
_ABSOLUTE = re.compile(r"(?<![^\s='\"])(?:/|[A-Za-z]:\\)[^\s'\"]+")


def record(*, target: Any = None, **parameters: Any) -> dict[str, Any]:
    """A report's `provenance`.

    `target` is a callable or the path of a script. There is no hash of the data, since it would
    confirm a guess at a record.
    """
    versions = {"python": platform.python_version()}
    for module, distribution in _LIBRARIES.items():
        if (module in _CORE or module in sys.modules) and (version := _version(distribution)):
            versions[distribution] = version
    return {
        "parameters": without_any_folders(to_plain(parameters)),
        "versions": versions,
        "target_sha256": None if target is None else target_hash(target),
        "data_sha256": None,
    }


def today() -> str:
    """The date of a report. The time of day would keep a seed from repeating the report."""
    return datetime.now(UTC).date().isoformat()


def without_folders(text: str) -> str:
    """Absolute paths in `text` become relative to the working folder, or else bare names."""

    def shortened(name: str) -> str:
        path, here = Path(name), Path.cwd()
        return str(path.relative_to(here)) if path.is_relative_to(here) else path.name

    # A word that is one path may have spaces in it.
    if Path(text).is_absolute() and os.path.lexists(Path(text).parent):
        return shortened(text)
    return _ABSOLUTE.sub(lambda match: shortened(match[0]), text)


def without_seeds(words: Any) -> Any:
    """The target's arguments without their values, of which any may be its secret seed."""
    if isinstance(words, list | tuple):
        return list(map(without_seeds, words))
    if not isinstance(words, str):
        return words
    return (
        (name[0] + "SECRET" * name[0].endswith("=")) if (name := _NAME.match(words)) else "SECRET"
    )


def without_any_folders(value: Any) -> Any:
    """`without_folders` for each text in nested plain data."""
    if isinstance(value, dict):
        return {name: without_any_folders(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_any_folders, value))
    return without_folders(value) if isinstance(value, str) else value


def target_hash(target: Any) -> str:
    """Changes with the target's source, the user's files that it imports, and bound settings."""
    if isinstance(target, str | Path):
        return files_hash([Path(target)])
    if isinstance(target, partial) and not (target.args or target.keywords):
        return target_hash(target.func)
    if isinstance(target, partial):
        # Anything larger than one value could be private data.
        bound = [*enumerate(target.args), *sorted(target.keywords.items())]
        settings = [(name, v if isinstance(v, _SETTINGS) else None) for name, v in bound]
        return data_hash([target_hash(target.func), settings])
    if isinstance(command := getattr(target, "command", None), list | tuple):
        return data_hash([command, files_hash(Path(part) for part in command)])
    code = inspect.unwrap(target) if inspect.isroutine(target) else type(target)
    name = getattr(code, "__qualname__", "")
    with suppress(TypeError, OSError):
        if (file := Path(inspect.getfile(code))).is_file():
            return data_hash([name, files_hash([file])])
    with suppress(TypeError, OSError):
        return data_hash(inspect.getsource(code))
    return data_hash([name, getattr(getattr(code, "__code__", None), "co_code", b"")])


def files_hash(files: Iterable[Path]) -> str:
    """One hash of the files that exist, and of the user's files that the Python ones import."""
    digest = hashlib.sha256()
    for file in files:
        with suppress(OSError, ValueError):
            for one in [file, *(imported_files(file) if file.suffix == ".py" else ())]:
                if one.is_file():
                    with one.open("rb") as stream:
                        digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def data_hash(data: Any) -> str:
    """Changes with any value, and not with the kind of file that held it."""
    digest = hashlib.sha256()
    _feed(digest, data)
    return digest.hexdigest()


def _feed(digest: "hashlib._Hash", data: Any) -> None:
    import numpy as np

    if isinstance(data, Path):
        digest.update(files_hash(sorted(data.rglob("*")) if data.is_dir() else [data]).encode())
    elif hasattr(data, "iloc") and hasattr(data, "columns"):
        _feed(digest, [(name, np.asarray(column)) for name, column in data.items()])
    elif isinstance(data, Mapping):
        _feed(digest, sorted(data.items(), key=lambda item: str(item[0])))
    elif isinstance(data, list | tuple):
        digest.update(f"[{len(data)}]".encode())
        for item in data:
            _feed(digest, item)
    elif hasattr(data, "__array__"):
        array = np.asarray(data.detach().cpu().double() if hasattr(data, "detach") else data)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    else:
        digest.update(f"{data!a};".encode())


@cache
def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
