"""Loads saved models as data wherever that can be done, and reads the records that go with them."""

import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.data.tables import read_arrays, read_table
from dpaudit.audit.runtime.targets import failure

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".sav", ".gz")
SUFFIXES = (".pt2", ".safetensors", ".onnx", ".h5", ".py", *_TORCH_SUFFIXES, *_PICKLE_SUFFIXES)
"""A name that ends so is a file's, and not that of a model on Hugging Face."""
_WRAPPED_IN = ("state_dict", "model_state_dict", "module_state_dict", "model")
# Opacus, DistributedDataParallel and torch.compile each put a prefix on every name.
_WRAPPERS = ("_module", "module", "_orig_mod")
_TRUST = "Loading it can run any code. If you trust its source, add --allow-pickle."


def load_model(path: Path, architecture: Callable[[], Any] | None, *, allow_pickle: bool) -> Any:
    """The model in a file. Weights need `architecture`, which builds the module to hold them."""
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. Give a saved model, or FILE.py:NAME of a training function."
        )
    try:
        content = _read(path, path.suffix.lower(), allow_pickle)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} does not load: {failure(error)}\nCheck that the file is whole, and that the "
            "libraries that saved it are installed."
        ) from error
    return _filled(architecture, content, path) if isinstance(content, Mapping) else content


def read_data(
    path: Path, columns: Sequence[str] | None, named: Sequence[str | None], cautions: list[str]
) -> tuple[Any, list[str | None]]:
    """A table, or the arrays `x` and `y` of an .npz file; and the real spelling of each name."""
    if path.suffix.lower() == ".npz" and (arrays := _arrays(path)) is not None:
        if columns:
            raise InputError(f"{path} holds arrays, so --column does not apply. Leave it out.")
        label, group = named
        for name in filter(None, (label, group)):
            if name not in arrays:
                raise InputError(f"{path} has no array {name!r}. It has: {', '.join(arrays)}.")
        x, y = arrays.get("x", arrays.get("X")), arrays.get(label or "y")
        return (x if y is None else (x, y)), [None, arrays[group] if group else None]
    table = read_table(path)
    cautions += table.warnings
    label, group = (name and table.column(name) for name in named)
    if not columns:
        return table.frame, [label, group]
    features = [name for name in dict.fromkeys(map(table.column, columns)) if name != label]
    groups = None if group is None else table.frame[group]
    return table.frame[features + [label] * (label is not None)], [label, groups]


def _arrays(path: Path) -> dict[str, Any] | None:
    if not _holds(path, "x.npy", "X.npy"):
        return None
    arrays = read_arrays(path)
    return arrays if {"x", "X"} & set(arrays) else None


def _read(path: Path, suffix: str, allow_pickle: bool) -> Any:
    if suffix == ".safetensors":
        try:
            from safetensors.torch import load_file
        except ImportError:
            raise InputError(f"Reading {path} needs a library: pip install safetensors.") from None
        return load_file(path)
    if suffix == ".pt2" or _holds(path, "/archive_format", "serialized_exported_program.json"):
        return _exported(path, allow_pickle)
    if suffix in _TORCH_SUFFIXES or _holds(path, "/data.pkl"):
        return _torch_file(path, allow_pickle)
    if suffix not in _PICKLE_SUFFIXES:
        raise InputError(
            f"{path} is no kind of model that dpaudit reads. Give .pt2, .safetensors, torch "
            "weights or a pickle; FILE.py:NAME for a training function; or only its predictions."
        )
    if not allow_pickle:
        raise InputError(f"{path} is a pickle. {_TRUST}")
    import joblib

    return joblib.load(path)


def _holds(path: Path, *endings: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(endings) for name in archive.namelist())
    except (zipfile.BadZipFile, OSError):  # Whatever reads the file next says what is wrong.
        return False


def _exported(path: Path, allow_pickle: bool) -> Any:
    import torch

    from dpaudit.audit.model.finished.torch_files import ExportedModel, UnsupportedError

    try:
        return ExportedModel(path)
    except UnsupportedError as error:
        if not allow_pickle:
            raise InputError(f"{path} has {error}, so it is more than data. {_TRUST}") from None
    return torch.export.load(path).module()


def _torch_file(path: Path, allow_pickle: bool) -> Any:
    import torch

    from dpaudit.audit.model.finished.torch_files import load_weights

    if _holds(path, "/constants.pkl"):
        if not allow_pickle:
            raise InputError(f"{path} is a TorchScript program. {_TRUST}")
        return torch.jit.load(path, map_location="cpu")  # type: ignore[no-untyped-call]
    try:
        return load_weights(path)
    except pickle.UnpicklingError:
        if not allow_pickle:
            raise InputError(
                f"{path} is a pickle of more than weights. {_TRUST} Or save model.state_dict()."
            ) from None
    return torch.load(path, map_location="cpu", weights_only=False)


def _filled(architecture: Callable[[], Any] | None, saved: Mapping[str, Any], path: Path) -> Any:
    if architecture is None:
        raise InputError(
            f"{path} holds weights and no model. Add --architecture FILE.py:NAME, a function or "
            "class that builds the module."
        )
    weights = next((saved[k] for k in _WRAPPED_IN if isinstance(saved.get(k), Mapping)), saved)
    try:
        module = architecture()
        own = {_bare(name): name for name in module.state_dict()}
        module.load_state_dict({own.get(_bare(name), name): w for name, w in weights.items()})
    except Exception as error:
        raise TargetError(
            f"The weights in {path} do not go into the architecture: {failure(error)}\n"
            "Build the module that they were saved from; --arg passes arguments."
        ) from error
    return module


def _bare(name: str) -> str:
    while name.partition(".")[0] in _WRAPPERS:
        name = name.partition(".")[2]
    return name
