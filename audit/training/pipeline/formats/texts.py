"""Text files with a record on each line: plain, or as JSON with lists and objects in it."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from dpaudit.audit.data.text import read_text
from dpaudit.audit.training.pipeline.records import PrivateRecords, numbered, sources

SUFFIXES = (".txt", ".text", ".md", ".jsonl", ".ndjson", ".json")
_LINES_SAMPLED = 100


def read_text_file(path: Path) -> PrivateRecords | None:
    """None where it is a table."""
    text = read_text(path)
    if "json" in path.suffix.lower():
        return _nested_json(path, text)
    lines = text.split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    sample = [lines[number] for number in filled[:_LINES_SAMPLED]]
    wordy = sum(bool(re.search(r"[^\W\deE]", line)) for line in sample)
    if 2 * wordy <= len(sample) or all("\t" in line for line in sample):
        return None

    def write(table: pd.DataFrame) -> bytes:
        # Blank lines stay where they are, since they may part the records.
        own = lines[: filled[min(len(table), len(filled)) - 1] + 1]
        for number, line in zip(filled, table["text"], strict=False):
            own[number] = line
        return ("\n".join(own) + "\n" * text.endswith("\n")).encode()

    frame = pd.DataFrame({"text": [lines[number] for number in filled]})
    return PrivateRecords(path, frame, write, texts=frozenset({"text"}))


def _nested_json(path: Path, text: str) -> PrivateRecords | None:
    rows: Any = None
    with suppress(ValueError, RecursionError):
        is_list = text.lstrip().startswith("[") and path.suffix.lower() == ".json"
        lines = filter(str.strip, text.split("\n"))
        rows = json.loads(text) if is_list else list(map(json.loads, lines))
    if not rows or not all(isinstance(row, dict) for row in rows):
        return None
    frame = pd.DataFrame(rows)
    rich = {name for row in rows for name, value in row.items() if isinstance(value, list | dict)}
    if not rich:
        return None
    # One number for them all, since tokens and their mask must keep one length.
    number = min(rich)
    longest = max(rows, key=lambda row: len(json.dumps([row.get(name) for name in rich])))

    def write(table: pd.DataFrame) -> bytes:
        own = []
        plain = json.loads(table.to_json(orient="records", double_precision=15))
        for cells, source, factor in zip(plain, *sources(table[number], len(rows)), strict=True):
            row = longest if factor > 0 else rows[source]
            own.append({name: row[name] if name in rich else cells[name] for name in row})
        return (json.dumps(own) if is_list else "".join(f"{json.dumps(r)}\n" for r in own)).encode()

    frame = frame.drop(columns=list(rich))
    return PrivateRecords(path, frame.assign(**{number: numbered(len(rows))}), write)
