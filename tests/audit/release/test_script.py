"""A script as a function of its private file: what it reads, what it leaves, what it gives."""

import json
import os
import pickle
import sys
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from dpaudit import InputError, TargetError
from dpaudit.attacks.outputs.flatten import flatten
from dpaudit.audit.data.rewriting import PrivateFile
from dpaudit.audit.data.tables import read_table
from dpaudit.audit.runtime.script.program import Program
from dpaudit.audit.runtime.script.script import open_script

AGES = "age,town\n30,a\n40,b\n50,a\n60,c\n"
PRELUDE = "import os, sys, csv, numpy as np, pandas as pd\nfrom pathlib import Path\n"
TOTAL = "total = int(pd.read_csv('people.csv').age.sum())\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Afterwards the user's files are as they were, and nothing is left in the temporary folder."""
    for name in ("project", "elsewhere", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "project/people.csv").write_text(AGES)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "project"


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextmanager
def opened(code, *arguments, name="release.py", data="people.csv", module=None, outputs=()):
    if code is not None:
        Path(name).write_text(PRELUDE + textwrap.dedent(code))
    root = Path(tempfile.gettempdir()).parent
    before, file = files_in(root), PrivateFile(read_table(data))
    state = Path.cwd(), list(sys.path), sys.modules["__main__"], open, os.stat
    program = Program.of(None if module else name, module)
    with open_script(program, file, arguments, outputs) as script:
        yield script.checked()
        assert not any(
            b"30,a" in (content or b"") for content in files_in(root / "temporary").values()
        )
    assert files_in(root) == before
    assert state == (Path.cwd(), sys.path, sys.modules["__main__"], open, os.stat)


def outputs_of(*given, **options):
    """On the table without its last record, whose ages add up to 120."""
    with opened(*given, **options) as script:
        first, second = (script(script.data.frame[:3]) for _ in range(2))
    assert flatten([first]).same_as(flatten([second]))
    return first


READERS = {
    "pandas": "pd.read_csv(path).age.sum()",
    "csv": "sum(int(row['age']) for row in csv.DictReader(open(path)))",
    "pathlib": "sum(int(line[:2]) for line in Path(path).read_text().split()[1:])",
    "loadtxt": "np.loadtxt(path, delimiter=',', skiprows=1, usecols=0).sum()",
    "pyarrow": "sum(pa.csv.read_csv(path)['age'].to_pylist())",
    "mapped": "sum(pa.csv.read_csv(pa.memory_map(str(path)))[0].to_pylist())",
    "polars": "pl.read_csv(path)['age'].sum()",
    "lazy": "pl.scan_csv(path).collect()['age'].sum()",
    "glob": "pd.read_csv(next(Path(path).parent.glob('peo*.csv'))).age.sum()",
}
PATHS = {
    "argument": "sys.argv[1]",
    "relative": "'people.csv'",
    "beside": "Path(__file__).resolve().parent / 'people.csv'",
    "absolute": "'{project}/people.csv'",
    "computed": "'{project}/people.csv'[::-1].encode().decode()[::-1]",
    "hidden": "bytes.fromhex('{hexed}').decode()",
}


@pytest.mark.parametrize("reader", READERS)
def test_the_neighbour_is_read_however_the_file_is_named(project, reader):
    imports = "import pyarrow as pa, pyarrow.csv\n"
    if "pl." in READERS[reader]:
        pytest.importorskip("polars")
        imports = "import polars as pl\n"
    data = project / "people.csv"
    paths = ", ".join(PATHS.values()).format(project=project, hexed=bytes(data).hex())
    code = f"{imports}for path in ({paths}): print(int({READERS[reader]}))"
    assert outputs_of(code, data)["printed"] == ["120"] * len(PATHS)


WRITERS = {
    "open": "open(path, 'w').write(str(total))",
    "left open": "kept = open(path, 'w'); kept.write(str(total))",
    "pandas": "pd.DataFrame({'n': [total]}).to_parquet(path)",
    "numpy": "np.savetxt(path, [total], '%d')",
    "pyarrow": "import pyarrow.parquet as pq, pyarrow as pa; "
    "pq.write_table(pa.table({'n': [total]}), path)",
    "polars": "import polars as pl; pl.DataFrame({'n': [total]}).write_csv(path)",
    "renamed": "Path('draft').write_text(str(total)); os.replace('draft', path)",
    "copied": "Path('draft').write_text(str(total)); __import__('shutil').move('draft', path)",
    "bz2": "import bz2; bz2.open(path, 'wt').write(str(total))",
    "shell": "os.system(f'echo {total} > {path}')",
    "sqlite": "import sqlite3; os.remove(path); c = sqlite3.connect(path); "
    "c.execute(f'create table t as select {total} as n'); c.commit()",
}


@pytest.mark.parametrize("writer", WRITERS)
def test_no_file_of_the_users_is_changed_wherever_the_script_writes(project, writer):
    if writer == "polars":
        pytest.importorskip("polars")
    far = project.parent / "elsewhere"
    for old in (project / "near", far / "far", far / "target"):
        old.write_text("old")
    (project / "link").symlink_to(far / "target")
    code = f"{TOTAL}for path in ('near', '{far}/far', 'link'):\n    {WRITERS[writer]}"
    outputs = outputs_of(code)
    for name in ("near", f"{far}/far"):
        assert [120] in [column.tolist() for column in flatten([outputs[name]]).columns.values()]


SAVERS = {
    "safetensors": "from safetensors.numpy import load_file, save_file\n"
    "save_file({'n': np.array([total])}, path); print(load_file(path)['n'].item())",
    "torchscript": "import torch; layer = torch.nn.Linear(1, 1); layer.bias.data.fill_(total)\n"
    "torch.jit.save(torch.jit.script(layer), path)\n"
    "print(int(torch.jit.load(open(path, 'rb')).bias))",
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_model_that_compiled_code_saves_far_away_does_not_replace_the_users(project, saver):
    (model := project.parent / "elsewhere/model").write_text("old")
    code = f"{TOTAL}path = '{model}'\n{SAVERS[saver]}"
    assert outputs_of(code, outputs=["-"]) == {"printed": ["120"]}


def test_a_writer_that_the_run_is_the_first_to_import_is_led_to_the_copy(project, monkeypatch):
    for name in ("sqlite3", "sqlite3.dbapi2"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    connect = f"__import__('sqlite' + '3').connect('{project.parent}/elsewhere/far')"
    code = f"{TOTAL}{connect}.execute('create table t (n)'); print(total)"
    assert outputs_of(code, outputs=["-"]) == {"printed": ["120"]}


def test_a_script_may_delete_and_append_and_each_run_starts_from_the_users_files(project):
    (project / "out").mkdir()
    (project / "out/old.txt").write_text("old")
    (project / "log.txt").write_text("first\n")
    code = f"""{TOTAL}import shutil
shutil.rmtree('out'); os.mkdir('out'); os.remove('people.csv')
print(os.listdir('out'), os.path.exists('people.csv'))
print(total, file=open('log.txt', 'a'))"""
    assert outputs_of(code) == {"printed": ["[] False"], "log.txt": ["first", "120"]}


def test_a_way_to_open_files_that_cannot_be_redirected_is_refused(project):
    with pytest.raises(InputError, match="cannot be led to a copy"):
        outputs_of(f"{TOTAL}import io; io.FileIO('{project.parent}/elsewhere/x', 'w')")
    assert not (project.parent / "elsewhere/x").exists()


def test_a_large_folder_is_not_copied_and_can_still_be_read(project):
    for folder in ("env", "many"):
        (project / folder).mkdir()
        for number in range(500):
            (project / folder / f"{number}.txt").write_text(str(number))
    (project / "env/pyvenv.cfg").touch()
    code = f"{TOTAL}print(sum(int(file.read_text()) for file in Path('many').iterdir()))"
    with opened(code) as script:
        assert script(script.data.frame)["printed"] == [str(sum(range(500)))]
        assert len(list(script.copies.rglob("*.txt"))) <= 200


def test_native_code_finds_all_that_a_pattern_covers(project):
    pytest.importorskip("polars")
    (project.parent / "elsewhere/a.csv").write_text("n\n1\n")
    (project.parent / "elsewhere/b.csv").write_text("n\n2\n")
    code = f"{TOTAL}import polars as pl; print(pl.read_csv('../elsewhere/*.csv')['n'].sum())"
    assert outputs_of(code) == {"printed": ["3"]}


def test_own_modules_start_afresh_and_frames_name_the_users_files(project):
    (project / "tools").mkdir()
    (project / "tools/state.py").write_text(
        "import sys\ncalls = []\nfile = sys._getframe().f_code.co_filename"
    )
    code = f"""{TOTAL}import logging
from tools import state
logging.basicConfig(stream=sys.stdout, level=logging.INFO, format='%(message)s')
state.calls.append(1); os.environ['SEEN'] = os.environ.get('SEEN', '') + 'x'
logging.info('%d %s', len(state.calls), os.environ['SEEN'])
print(state.file.encode().hex(), sys._getframe().f_code.co_filename.encode().hex())"""
    counts, files = outputs_of(code)["printed"]
    assert counts == "1 x"
    assert files.split() == [
        bytes(project / name).hex() for name in ("tools/state.py", "release.py")
    ]


def test_times_and_temporary_names_are_no_outputs():
    code = f"""import time, uuid, tempfile, datetime, logging, json, gzip
from datetime import datetime as D
start, began = time.perf_counter(), D.now()
{TOTAL}logging.basicConfig(stream=sys.stdout, format='%(asctime)s %(message)s')
logging.warning('took %s or %s', time.perf_counter() - start, (D.now() - began).total_seconds())
print(time.time(), time.ctime(), D.now(datetime.UTC).isoformat(), pd.Timestamp.now(), object())
print(uuid.uuid4(), uuid.uuid4().hex[:8], tempfile.mkdtemp(), os.getcwd(), isinstance(began, D))
name = D.now().strftime('out_%Y%m%d_%H%M%S.json.gz')
with gzip.open(name, 'wt') as out: json.dump({{'at': time.time_ns(), 'total': total}}, out)"""
    outputs = outputs_of(code)
    assert outputs["out_0.json.gz"] == {"at": 0, "total": 120}
    assert outputs["printed"][-1].endswith("True")


def test_a_file_with_a_random_name_is_still_read():
    with opened(f"{TOTAL}open(os.urandom(6).hex() + '.txt', 'w').write(str(total))") as script:
        ((_, content),) = script(script.data.frame[:3])["other files"]
    assert content == ["120"]


def test_outputs_are_read_by_content():
    code = """
    import pickle, matplotlib.pyplot as plt
    sums = pd.read_csv('people.csv').groupby('town').age.sum()
    sums.to_csv('a.csv'); (sums + 0.5).to_csv('b.csv', sep=';', decimal=',')
    sums.to_excel('a.xlsx'); sums.to_frame().to_parquet('a.parquet')
    sums.reset_index().to_json('a.json', orient='records')
    np.savez('a.npz', sums=sums); pickle.dump(sums.to_dict(), open('a.pkl', 'wb'))
    plt.figure(figsize=(1, 1)); plt.axis('off'); plt.plot(sums.values)
    for kind in ('png', 'svg', 'pdf'): plt.savefig(f'a.{kind}')
    """
    with opened(code) as script:
        part, again, whole = (script(script.data.frame[:rows]) for rows in (3, 3, 4))
    sums = {"age": {"a": 80, "b": 40}}
    assert part["a.csv"] == part["a.parquet"] == part["a.json"] == part["a.xlsx"]["Sheet1"] == sums
    assert part["b.csv"] == {"age": {"a": 80.5, "b": 40.5}}
    assert part["a.pkl"] == sums["age"]
    np.testing.assert_array_equal(part["a.npz"]["sums.npy"], [80, 40])
    assert part["a.png"]["pixels"] == again["a.png"]["pixels"] != whole["a.png"]["pixels"]
    assert all(part[name] == again[name] != whole[name] for name in ("a.svg", "a.pdf"))


def test_only_the_named_outputs_are_released():
    code = (
        f"{TOTAL}print(total); os.mkdir('site')\nfor n in ('a', 'site/b'): open(n, 'w').write('x')"
    )
    assert set(outputs_of(code, outputs=["site"])) == {"site/b"}
    assert set(outputs_of(code, outputs=["-", "./a"])) == {"printed", "a"}
    with pytest.raises(InputError, match="does not write b"):
        outputs_of(code, outputs=["b"])


def test_a_script_that_expects_its_own_folder_runs_there(monkeypatch, project):
    monkeypatch.chdir(project.parent / "elsewhere")
    outputs = outputs_of(
        f"{TOTAL}print(total)", name="../project/s.py", data="../project/people.csv"
    )
    assert outputs == {"printed": ["120"]}


def test_a_package_runs_as_python_m_would(project):
    (project / "tool").mkdir()
    (project / "tool/__init__.py").write_text("STEP = 1")
    (project / "tool/__main__.py").write_text(
        f"{PRELUDE}from . import STEP\n{TOTAL}"
        "print(total + STEP, __name__, sys.argv[1]); sys.exit(0)"
    )
    assert outputs_of(None, "word", module="tool") == {"printed": ["121 __main__ word"]}


def test_a_notebook_runs_with_its_magics_and_keeps_its_lines():
    sources = [
        f"%matplotlib inline\n!pip install nothing\n{PRELUDE}pd.read_csv?",
        f"%%time\n{TOTAL}text = '''\n%kept\n'''",
        "if total:\n    %time half = total // 2\n!echo {half}\nhalf;",
        "print(text.strip(), sys._getframe().f_lineno)\ntotal",
    ]
    cells = [{"cell_type": "code", "source": s.splitlines(keepends=True)} for s in sources]
    cells.insert(1, {"cell_type": "markdown", "source": ["# Title"]})
    Path("a.ipynb").write_text(text := json.dumps({"cells": cells}, indent=1))
    line = text[: text.index("print(text")].count("\n") + 1
    assert outputs_of(None, name="a.ipynb") == {"printed": ["60", f"%kept {line}", "120"]}


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("print(os.path.exists('people.csv'))", InputError, "never reads"),
        (TOTAL, InputError, "prints nothing"),
        (f"{TOTAL}print(total / 0)", TargetError, r"ZeroDivisionError.*\n.*release.py, line 4"),
        ("import argparse; argparse.ArgumentParser().error('no input')", TargetError, "no input"),
        ("def", InputError, "not a Python script"),
    ],
)
def test_a_script_that_cannot_be_audited_is_bad_input(code, error, words):
    with pytest.raises(error, match=words):
        outputs_of(code)


def test_it_can_be_sent_to_a_worker():
    with opened(f"{TOTAL}print(total)") as script:
        assert pickle.loads(pickle.dumps(script))(script.data.frame[:3]) == {"printed": ["120"]}
