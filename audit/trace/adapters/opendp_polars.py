"""OpenDP's Polars API. The library answers the query without noise, and says what it would add.

That covers a `select` or a `group_by` of counts, sums and means, with a threshold or with given
keys. Any other query is left unseen.
"""

import io
import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpaudit.audit.trace.adapter import add_noise, untraced

_ADDITIVE = ("frame_len", "len", "count", "null_count", "n_unique", "sum", "mean", "noise")
_NOISES: dict[str, Any] = {
    "Integer Laplace": "discrete laplace",
    "Integer Gaussian": "discrete gaussian",
    "Float Laplace": "laplace",
    "Float Gaussian": "gaussian",
}
_LENGTH = "length of "


def private_frame(measurement: Any, given: Mapping[str, Any], data: Any) -> Any:
    """What `make_private_lazyframe` would release."""
    opendp = sys.modules["opendp.measurements"]
    text = given["lazyframe"].serialize(format="json")
    plan = json.loads(text)
    filters: list[Any] = []
    while "Filter" in plan:
        filters.insert(0, _loaded("Expr", plan["Filter"]["predicate"]))
        plan = plan["Filter"]["input"]
    aggregates = _aggregates(plan)
    if "Shuffle" in text or not aggregates or not all(map(_is_additive, aggregates)):
        return NotImplemented
    if filters:  # The summary takes none. One that bounds a count stands in for the threshold.
        unfiltered = {"lazyframe": _loaded("LazyFrame", plan), "threshold": 0}
        measurement = opendp.make_private_lazyframe(**{**given, **unfiltered})
    bill = sys.modules["opendp.accuracy"].summarize_polars_measurement(measurement).to_dicts()
    # A mean has two rows in the summary: its sum, and then its length.
    names = [row["column"] for row in bill]
    names = [_LENGTH * (name in names[:at]) + name for at, name in enumerate(names)]
    aggregates += [length for one in list(aggregates) if (length := _split_mean(one))]
    exact = {"lazyframe": _loaded("LazyFrame", plan), "global_scale": 0.0, "threshold": 0}
    result = untraced(opendp.make_private_lazyframe(**{**given, **exact}), data)
    frame = result.collect()
    frame = frame.sort(keys) if (keys := [c for c in frame.columns if c not in names]) else frame
    frame = frame.with_columns(map(_noisy, map(frame.get_column, names), bill))
    for name, row in zip(names, bill, strict=True):
        if row.get("threshold") is not None:
            frame = frame.filter(frame[name] > row["threshold"])
        if name != row["column"]:
            frame = frame.with_columns(frame[row["column"]] / frame[name]).drop(name)
    frame = frame.filter(filters) if filters else frame
    result.collect, result.lazy = lambda: frame, frame.lazy
    return result


def _loaded(kind: str, node: Any) -> Any:
    polars = sys.modules["polars"]
    return getattr(polars, kind).deserialize(io.StringIO(json.dumps(node)), format="json")


def _aggregates(plan: Any) -> list[Any]:
    if "Join" in plan:
        sides = (plan["Join"][side] for side in ("input_left", "input_right"))
        return next((side["GroupBy"]["aggs"] for side in sides if "GroupBy" in side), [])
    return plan.get("GroupBy", {}).get("aggs") or plan.get("Select", {}).get("expr") or []


def _call(expression: Any) -> Any:
    while "Alias" in expression:
        expression = expression["Alias"][0]
    return expression.get("Function", {}) if isinstance(expression, dict) else {}


def _plugin(expression: Any) -> Any:
    function = _call(expression).get("function", {})
    return function.get("FfiPlugin", {}) if isinstance(function, dict) else {}


def _is_additive(expression: Any) -> bool:
    return _plugin(expression).get("symbol", "").removeprefix("dp_") in _ADDITIVE


def _split_mean(expression: Any) -> Any:
    """Turns a mean into its sum, and returns the length that it was to be divided by."""
    if _plugin(expression)["symbol"] != "dp_mean":
        return None
    name = _loaded("Expr", expression).meta.output_name()
    _plugin(expression)["symbol"] = "dp_sum"
    length = _loaded("Expr", _call(expression)["input"][0]).dp.len().alias(_LENGTH + name)
    return json.loads(length.meta.serialize(format="json"))


def _noisy(column: Any, row: Mapping[str, Any]) -> Any:
    if not row["scale"] or not len(column):
        return column
    exact = column.to_numpy()
    noisy = np.array([add_noise(one, _NOISES[row["distribution"]], row["scale"]) for one in exact])
    if exact.dtype.kind in "iu":
        noisy = np.clip(noisy, np.iinfo(exact.dtype).min, np.iinfo(exact.dtype).max)
    return type(column)(column.name, noisy.astype(exact.dtype))
