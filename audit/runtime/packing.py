"""Carries the target to a worker that has no copy of the user's files.

The worker imports the user's modules from their source, so that what they do on import (such as
switching on a library's features) happens there too. Their data is then overwritten with the
parent's, so that anything drawn at random on import is the same everywhere.
"""

import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from dpaudit.audit.core.sources import imported_files, is_users
from dpaudit.audit.runtime.targets import unwrapped

Sources = dict[str, tuple[str, bytes]]
"""File name and source, by module name."""


@dataclass(frozen=True)
class Packed:
    """An object, with the user's code that it needs."""

    sources: Sources
    by_import: bytes
    by_value: bytes | None
    """For a worker on which the import fails, as when it reads a file that is not there."""

    def open(self) -> Any:
        """The object, in a worker."""
        sys.meta_path.insert(0, _SourceFinder(self.sources))
        try:
            value, module_data = pickle.loads(self.by_import)
            for name, data in module_data.items():
                vars(importlib.import_module(name)).update(data)
        except (Exception, SystemExit):
            if self.by_value is None:
                raise
            return pickle.loads(self.by_value)
        return value


def pack(value: Any, *, remote: bool) -> Packed:
    """`value` for workers. Those that are `remote` may lack the files that its modules read."""
    sources = _sources(_users_modules_in(value))
    loaded = [sys.modules[name] for name in sources if is_users(sys.modules.get(name))]
    if any(getattr(module.__spec__, "_initializing", False) for module in loaded):
        # The audit was started by an import, which each worker would start again.
        return Packed({}, _by_value((value, {}), loaded), None)
    module_data = {module.__name__: _data_of(module) for module in loaded}
    by_value = None
    if remote and loaded:
        with suppress(Exception):
            by_value = _by_value(value, loaded)
    return Packed(sources, cloudpickle.dumps((value, module_data)), by_value)


def pack_modules(value: Any) -> tuple[Packed, list[str]]:
    """What imports the modules behind `value` afresh, with none of their data, and their names.

    A script, or a module whose import started the audit, is left out: it would start it again.
    """
    modules = [sys.modules.get(getattr(unwrapped(value), "__module__", None) or "")]
    with suppress(Exception):  # Not every target can be pickled.
        modules += _users_modules_in(value)
    whole = {
        module.__name__: module
        for module in modules
        if module is not None
        and module.__name__.partition(".")[0] not in ("__main__", "dpaudit")
        and not getattr(module.__spec__, "_initializing", False)
    }
    sources = _sources([module for module in whole.values() if is_users(module)])
    names = sorted({*whole, *(name for name in sources if name in sys.modules)})
    return Packed(sources, pickle.dumps((None, {name: {} for name in names})), None), names


class _ModuleLister(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes which modules a pickle refers to."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif callable(value) and isinstance(name := getattr(value, "__module__", None), str):
            self.modules.add(name)
        return super().reducer_override(value)


def _users_modules_in(value: Any) -> list[ModuleType]:
    lister = _ModuleLister()
    lister.dump(value)
    modules = (sys.modules.get(name) for name in sorted(lister.modules))
    return [module for module in modules if module is not None and is_users(module)]


def _sources(modules: list[ModuleType]) -> Sources:
    files: dict[str, Path] = {}
    for module in modules:
        if file := vars(module).get("__file__"):
            files |= {name: path for path, name in imported_files(Path(file)).items()}
            files[module.__name__] = Path(file)
    files.pop("__main__", None)
    # An installed library keeps its name, though a file beside the target may bear it too.
    return {
        name: (str(file), file.read_bytes())
        for name, file in files.items()
        if file.is_file() and (name not in sys.modules or is_users(sys.modules[name]))
    }


def _data_of(module: ModuleType) -> dict[str, Any]:
    data = {}
    for name, value in vars(module).items():
        is_code = isinstance(value, ModuleType | FunctionType | type)
        if name.isidentifier() and not name.startswith("__") and not is_code:
            with suppress(Exception):  # The worker's own import makes what cannot travel.
                pickle.loads(pickle.dumps(value))
                data[name] = value
    return data


def _by_value(value: Any, modules: list[ModuleType]) -> bytes:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in modules if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _SourceFinder(MetaPathFinder, Loader):
    """Imports the modules of a packed object, and the packages above them."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._packages = {
            ".".join(name.split(".")[:-height]): str(Path(file).parents[height - 1])
            for name, (file, _) in sources.items()
            for height in range(1, name.count(".") + 1)
            if not file.endswith("__init__.py") and height <= len(Path(file).parents)
        }

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._sources and name not in self._packages:
            return None
        folder = self._packages.get(name)
        file = self._sources[name][0] if name in self._sources else f"{folder}/__init__.py"
        spec = ModuleSpec(name, self, origin=file)
        spec.has_location = True
        if file.endswith("__init__.py"):
            spec.submodule_search_locations = [str(Path(file).parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file = str(module.__file__)
        if module.__name__ in self._sources:
            source = self._sources[module.__name__][1]
        else:
            source = Path(file).read_bytes() if Path(file).is_file() else b""
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
