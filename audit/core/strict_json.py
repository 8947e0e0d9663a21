"""Turns results into data that any strict JSON parser accepts."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any


def to_plain(value: Any) -> Any:
    """`value` as dicts, lists, strings, finite numbers, booleans and None.

    JSON has no NaN or infinity, so those become the strings "nan", "inf" and "-inf".
    """
    if isinstance(value, Enum):
        return to_plain(value.value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return to_plain(plain)
    return str(value)
