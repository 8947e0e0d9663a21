"""Carries out a study and writes its files."""

import json
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from threadpoolctl import threadpool_limits

from dpaudit import InputError
from dpaudit.audit.core import provenance
from dpaudit.audit.core.strict_json import to_plain
from dpaudit.audit.data.tables import write_csv
from experiments.catalogue import Study
from experiments.figures import style
from experiments.run import Row, Run

_DIGITS = 6


def carry_out(study: Study, run: Run, folder: Path) -> list[Path]:
    """Write results.csv, timings.csv, the figures and manifest.json, and return their paths."""
    _prepare(folder)
    measure = import_module(f"experiments.studies.{study.module}").measure
    # Sums that threads share out can differ in their last bits from one machine to the next.
    with threadpool_limits(1), run.timed(study.name):
        rows = list(measure(run))
    results, timings, manifest = (
        folder / name for name in ("results.csv", "timings.csv", "manifest.json")
    )
    write_csv(_table(rows), results)
    write_csv(_table(run.timings), timings)
    try:
        figures = draw_figures(study, pd.DataFrame(rows), folder)
        text = json.dumps(to_plain(_manifest(study, run, figures)), indent=2, allow_nan=False)
        manifest.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise _unwritable(folder, error) from error
    return [results, timings, *figures, manifest]


def draw_figures(study: Study, results: pd.DataFrame, folder: Path) -> list[Path]:
    """Save the study's figures as PNG files."""
    paths = []
    with matplotlib.rc_context(style.SETTINGS):
        for name, figure in import_module(f"experiments.figures.{study.module}").draw(results):
            paths.append(folder / f"{name}.png")
            style.save(figure, paths[-1])
    return paths


def _prepare(folder: Path) -> None:
    """Fail now, and not after minutes of work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(folder, error) from error


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"{folder} cannot be written to: {error.strerror}. Choose another --out.")


def _table(rows: Sequence[Row]) -> pd.DataFrame:
    """Nullable columns keep whole numbers whole beside the blanks of other rows."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pd.DataFrame(
        {name: pd.array([_rounded(row.get(name)) for row in rows]) for name in names}
    )


def _rounded(value: Any) -> Any:
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


def _manifest(study: Study, run: Run, figures: Sequence[Path]) -> dict[str, Any]:
    versions = provenance.record()["versions"]
    return {
        "study": study.name,
        "quick": run.quick,
        "seed": run.seed,
        "data": run.table and run.table.describe(),
        "parameters": run.parameters,
        "versions": {**versions, "matplotlib": matplotlib.__version__, **run.versions},
        "skipped": run.skipped,
        "figures": [path.name for path in figures],
    }
