"""The sentences in which a report gives its figures."""

import json
import math
from collections.abc import Mapping
from typing import Any

from dpaudit.audit.render.document import Lines
from dpaudit.audit.render.text import percent


def scope(details: Mapping[str, Any]) -> str:
    """What the audit takes to be private, and what public."""
    text = ""
    if private := details.get("private"):
        text += f". The private records are {private}"
    if public := details.get("public"):
        text += f". Taken to be public: {'; '.join(public)}"
    return text and f"{text}."


def power(epsilon: float | None, delta: float | None, claimed: float) -> str:
    """The smallest fault that could have been found, beside the claimed δ."""
    faults = [] if epsilon is None else [f"a true ε of {math.ceil(epsilon * 100) / 100:g}"]
    faults += [] if delta is None else [f"a true δ of {delta:.2g}"]
    text = f"The smallest fault that this audit could have found is {', or '.join(faults)}."
    if delta is None:
        text += " It cannot see a fault in δ."
    elif 0 < claimed < delta / 2:
        text += f" A δ of {claimed:g} is out of its reach."
    return text if faults else "Only a nearly perfect attack would have shown."


def origin(seed: int, runs: int | None, provenance: Mapping[str, Any]) -> Lines:
    """What it takes to make the report again."""
    rows = {
        "Seed": str(seed),
        "Runs": None if runs is None else f"{runs:,}",
        "Parameters": ", ".join(
            f"{name} = {json.dumps(value, ensure_ascii=False)}"
            for name, value in provenance.get("parameters", {}).items()
            if value is not None
        ),
        "Target hash": provenance.get("target_sha256"),
        "Data hash": provenance.get("data_sha256"),
        "Versions": ", ".join(f"{k} {v}" for k, v in provenance.get("versions", {}).items()),
    }
    return [(label, text) for label, text in rows.items() if text]


def confidence(level: float) -> str:
    return f"{level * 100:.10g}% confidence"


def rate(value: float, interval: tuple[float, float]) -> str:
    return f"{percent(value)} ({percent(interval[0])} to {percent(interval[1])})"


def lower_bound(bound: float) -> str:
    """Rounded down, so that it stays one."""
    digits = 3 if bound < 1.1 else 2
    return f"{math.floor(bound * 10**digits) / 10**digits:g}"
