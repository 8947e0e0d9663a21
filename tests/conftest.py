import json
import os
from dataclasses import dataclass

import pytest

# The tests run side by side, so libraries' own threads would only get in each other's way.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")


def _refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_refuse_constant)


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs one command line in this process."""
    from dpaudit.audit.cli.main import run

    monkeypatch.delenv("COLUMNS", raising=False)  # pytest-xdist sets it.

    def invoke(*arguments):
        capfd.readouterr()
        code = run([str(argument) for argument in arguments])
        return Outcome(code, *capfd.readouterr())

    return invoke


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """No test sees another's saved work, or the user's."""
    monkeypatch.setenv("DPAUDIT_CACHE", str(tmp_path_factory.mktemp("cache")))
