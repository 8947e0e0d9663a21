"""Libraries are imported once for all runs, where that changes nothing for the script."""

import gc
import os
import sys

import pytest

from dpaudit.audit.runtime.script.program import Program
from dpaudit.audit.training.pipeline.preloading import import_libraries

SETTING = "import os\nos.environ['LEVEL'] = 'high'\n"


@pytest.mark.parametrize(
    ("start", "level"),
    [
        ("", "unset"),
        (SETTING, "high"),
        ("import os\nos.environ.setdefault('LEVEL', 'high')\n", "high"),
        ("import settings\n", "high"),
        ("import os, sys\nos.environ['LEVEL'] = sys.argv[1]\n", None),
        ("import os, sys\nos.environ.update(LEVEL=sys.argv[1])\n", None),
    ],
)
def test_a_library_loads_in_the_environment_that_the_script_sets(
    tmp_path, monkeypatch, start, level
):
    (libraries := tmp_path / "libraries").mkdir()
    (libraries / "library.py").write_text("import os\nlevel = os.environ.get('LEVEL', 'unset')")
    (tmp_path / "settings.py").write_text(SETTING)
    (tmp_path / "train.py").write_text(f"{start}import library")
    program = Program.of(tmp_path / "train.py")
    monkeypatch.syspath_prepend(libraries)
    import_libraries(program)
    gc.unfreeze()
    assert getattr(sys.modules.pop("library", None), "level", None) == level
    assert "LEVEL" not in os.environ
