"""Reads torch's files as data: weights, and `torch.export` archives.

`torch.export.load` unpickles parts of an archive and evaluates others as Python, so a file can make
it run anything. This reads only the JSON graph and the raw tensors, and calls only ATen operators.
"""

import io
import json
import operator
import pickle
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from dpaudit.audit.core.errors import InputError

# Before this release, a crafted file can run code even under `weights_only` (CVE-2026-24747).
_SAFE_TORCH = "2.10"
# The numbers of `torch/_export/serde/schema.py`.
_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_LITERALS = ("int", "ints", "float", "floats", "bool", "bools", "string", "strings")
_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "floordiv",
    "truediv",
    "mod",
    "eq",
    "ne",
    "ge",
    "gt",
    "le",
    "lt",
)
# These reach beyond tensors.
_REFUSED = frozenset({"from_file", "save", "_print", "set_"})
_BATCH = 2048
# Where torch 2.7 and earlier put each part, and where 2.8 does.
_FIRST_LAYOUT = {
    "serialized_exported_program.json": "models/model.json",
    "serialized_state_dict.pt": "data/weights/model.pt",
    "serialized_constants.pt": "data/constants/model.pt",
}
_POSITIONAL = 1


def require_safe_torch() -> None:
    """The requirement in the package's metadata does not bind whoever downgrades later."""
    if TorchVersion(torch.__version__) < _SAFE_TORCH:
        raise InputError(
            f"Under torch {torch.__version__}, a file of weights can run code as it loads. "
            f"Upgrade: pip install 'torch>={_SAFE_TORCH}'."
        )


def load_weights(source: Path | IO[bytes]) -> Any:
    """Raises `pickle.UnpicklingError` where the file holds more than tensors and plain data."""
    require_safe_torch()
    with warnings.catch_warnings(action="ignore"):
        return torch.load(source, map_location="cpu", weights_only=True)


class UnsupportedError(ValueError):
    """The archive holds more than tensors and ATen operators."""


class ExportedModel:
    """A callable from a batch of records to the program's first output."""

    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            files = {
                _FIRST_LAYOUT.get(name, name.partition("/")[2]): archive.read(name)
                for name in archive.namelist()
            }
        try:
            self._read(files)
        except (KeyError, StopIteration):
            raise UnsupportedError("a layout or a type that dpaudit does not know") from None

    def _read(self, files: Mapping[str, bytes]) -> None:
        program = json.loads(files["models/model.json"])["graph_module"]
        graph, saved = program["graph"], _tensors(files, "weights") | _tensors(files, "constants")
        self._constants, inputs = {}, []
        for spec in program["signature"]["input_specs"]:
            ((kind, entry),) = spec.items()
            if kind == "user_input":
                inputs.append(entry["arg"]["as_tensor"]["name"])
            elif kind in ("parameter", "buffer", "tensor_constant"):
                self._constants[entry["arg"]["name"]] = saved[entry[f"{kind}_name"]]
            else:
                raise UnsupportedError(f"an input of kind {kind}")
        if len(inputs) != 1:
            raise UnsupportedError(f"{len(inputs)} inputs")
        self._input, self._form = inputs[0], graph["tensor_values"][inputs[0]]
        self._steps = [(_operator(node["target"]), node) for node in graph["nodes"]]
        outputs = (spec.get("user_output") for spec in program["signature"]["output_specs"])
        self._output = next(filter(None, outputs))["arg"]

    def __call__(self, x: np.ndarray) -> torch.Tensor:
        rows, *shape = (size.get("as_int") for size in self._form["sizes"])
        inputs = torch.tensor(np.ascontiguousarray(x)).to(_DTYPES[self._form["dtype"]])
        if None not in shape:
            inputs = inputs.reshape(len(x), *shape)
        # A program is traced for one size of batch, or for any above 1, so the last is filled up.
        size = rows or max(2, min(len(x), _BATCH))
        filled = torch.cat([inputs, inputs[:1].expand(-len(x) % size, *inputs.shape[1:])])
        with torch.no_grad():
            outputs = [self._run(batch).reshape(size, -1) for batch in torch.split(filled, size)]
        return torch.cat(outputs)[: len(x)].double()

    def _run(self, batch: torch.Tensor) -> torch.Tensor:
        values: dict[str, Any] = {**self._constants, self._input: batch}
        for function, node in self._steps:
            given = [(one, _value(one["arg"], values)) for one in node["inputs"]]
            # Older programs give no kinds. ATen's operators take any argument by its name.
            usual = None if isinstance(function, torch._ops.OpOverload) else _POSITIONAL
            result = function(
                *(value for one, value in given if (one.get("kind") or usual) == _POSITIONAL),
                **{
                    o["name"]: value
                    for o, value in given
                    if (o.get("kind") or usual) != _POSITIONAL
                },
            )
            several = len(node["outputs"]) > 1
            for output, part in zip(node["outputs"], result if several else [result], strict=False):
                _store(output, part, values)
        answer: torch.Tensor = _value(self._output, values)
        return answer


def _tensors(files: Mapping[str, bytes], folder: str) -> dict[str, torch.Tensor]:
    if (whole := files.get(f"data/{folder}/model.pt")) is not None:
        try:
            return dict(load_weights(io.BytesIO(whole))) if whole else {}
        except pickle.UnpicklingError:
            raise UnsupportedError("a pickled object") from None
    tensors = {}
    listing = json.loads(files[f"data/{folder}/model_{folder}_config.json"])["config"]
    for name, entry in listing.items():
        if entry["use_pickle"]:
            raise UnsupportedError("a pickled object")
        form, content = entry["tensor_meta"], files[f"data/{folder}/{entry['path_name']}"]
        dtype = _DTYPES[form["dtype"]]
        flat = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0)
        sizes, strides = ([n["as_int"] for n in form[key]] for key in ("sizes", "strides"))
        tensors[name] = flat.as_strided(sizes, strides, form["storage_offset"]["as_int"])
    return tensors


def _operator(target: str) -> Callable[..., Any]:
    match target.split("."):
        case ["_operator", name] if name in _ARITHMETIC:
            return getattr(operator, name)  # type: ignore[no-any-return]
        case ["torch", "ops", "aten", name, overload] if name not in _REFUSED:
            schema = f"aten::{name}" + ("" if overload == "default" else f".{overload}")
            # Operators that only TorchScript's interpreter knows have no kernel.
            if name.startswith("sym_") or torch._C._dispatch_has_kernel(schema):
                found = getattr(getattr(torch.ops.aten, name), overload)
                if isinstance(found, torch._ops.OpOverload):
                    return found
    raise UnsupportedError(f"the operator {target[:60]!r}")


def _value(argument: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    ((tag, content),) = argument.items()
    kind = tag.removeprefix("as_")
    if kind in _LITERALS:
        return float(content) if kind == "float" else content
    fixed: dict[str, Callable[[], Any]] = {
        "none": lambda: None,
        "name": lambda: values[content],
        "tensor": lambda: values[content["name"]],
        "tensors": lambda: [values[one["name"]] for one in content],
        "scalar_type": lambda: _DTYPES[content],
        "memory_format": lambda: _MEMORY_FORMATS[content],
        "layout": lambda: torch.strided,
        "device": lambda: torch.device("cpu"),
    }
    if kind in fixed:
        return fixed[kind]()
    if not kind.startswith(("sym_", "optional_")):
        raise UnsupportedError(f"an argument of kind {kind}")
    many = isinstance(content, list)
    return [_value(one, values) for one in content] if many else _value(content, values)


def _store(output: Mapping[str, Any], result: Any, values: dict[str, Any]) -> None:
    ((tag, content),) = output.items()
    if tag == "as_tensors":
        values.update((one["name"], part) for one, part in zip(content, result, strict=True))
    elif tag != "as_none":
        values[content.get("name") or content.get("as_name")] = result
