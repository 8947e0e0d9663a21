import sys

import pytest

from experiments.command import main


@pytest.fixture
def study(tmp_path):
    """Runs one study quickly in this process, and returns its folder."""

    def run(name, *flags):
        folder = tmp_path / "out"
        assert main([name, "--quick", "--out", str(folder), *map(str, flags)]) == 0
        return folder

    return run


@pytest.fixture
def core_install(monkeypatch, tmp_path):
    """No library of the extras can be imported, and there is no R."""
    for module in ("diffprivlib", "pydp.algorithms.laplacian", "opendp.prelude"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("PATH", str(tmp_path))
