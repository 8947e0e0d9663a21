"""Tries a training function for noise that is the same in every fresh run."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpaudit.audit.model.calibration import remembered_calibration
from dpaudit.audit.model.querying import Task
from dpaudit.audit.model.records import as_records
from dpaudit.audit.runtime.seeds.restarts import Rows
from dpaudit.audit.runtime.seeds.trial import Caller, SeedTrial
from dpaudit.audit.runtime.targets import Target, open_parameters


def try_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial:
    """For the arguments of `audit_model`."""
    records = as_records(given["data"], given["label"], given["group"])
    x, y = records.x, records.y

    def output(train: Target, rows: Rows, rng: np.random.Generator) -> Any:
        offered = {"rng": rng} if "rng" in open_parameters(train) else {}
        with remembered_calibration(), warnings.catch_warnings(action="ignore"):
            model = train(x[rows], y[rows], **offered)
            return Task.of(model, x, y, records.label_names).predict(model, x, y[rows])

    caller = Caller(given["claim"], len(records), output, counts_as_run=False)
    return SeedTrial(target, caller, given["seed"])
