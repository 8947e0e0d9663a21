import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import stats

from dpaudit import CommandTarget, TargetError
from dpaudit.audit.runtime.external import CommandError

EXAMPLES = Path(__file__).parents[3] / "examples" / "languages"
needs_r = pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    program = tmp_path_factory.mktemp("cpp") / "sum"
    subprocess.run(["g++", "-O1", "-o", program, EXAMPLES / "sum.cpp"], check=True)
    return str(program)


def python(body, timeout=30):
    return closing(CommandTarget([sys.executable, "-S", "-c", body], timeout))


def draw(target, data=(1.0,), size=2, **arguments):
    data = data if isinstance(data, pd.DataFrame) else np.array(data)
    return target(data, size=size, rng=np.random.default_rng(0), **arguments)


@needs_r
def test_the_r_example_draws_the_laplace_mean():
    with closing(CommandTarget(["Rscript", str(EXAMPLES / "mean.R")])) as target:
        outputs = draw(target, [20.0, 1e9], size=5000)
        assert stats.kstest(outputs, stats.laplace(60, 50).cdf).pvalue > 1e-3
        assert draw(target, [20.0, 1e9], size=5000).tolist() == outputs.tolist()
        assert draw(target, []) == [None, None]


def test_the_cpp_example_draws_the_laplace_sum(compiled):
    with closing(CommandTarget([compiled])) as target:
        for data, total in (([20.0, np.nan, np.inf, -5.0], 120), ([], 0)):
            outputs = draw(target, data, size=5000)
            assert stats.kstest(outputs, stats.laplace(total, 100).cdf).pvalue > 1e-3


def test_a_request_is_strict_json_however_large():
    echo = "import json\nwhile 1: print(json.dumps({'outputs': [input()]}), flush=True)"
    table = pd.DataFrame({"x": [np.nan, np.inf] * 20_000, "name": ["NaN", None] * 20_000})
    with python(echo) as target:
        (line,) = draw(target, table, size=1, epsilon=0.5)
    request = json.loads(line, parse_constant=pytest.fail)
    assert request["data"] == {"x": [None, np.inf] * 20_000, "name": ["NaN", None] * 20_000}
    assert (request["size"], request["arguments"]) == (1, {"epsilon": 0.5})


def test_an_error_reply_is_the_targets_own_exception():
    program = """while 1: input(); print('{"error": "too few rows"}', flush=True)"""
    with python(program) as target, pytest.raises(CommandError, match="too few rows"):
        draw(target)


@pytest.mark.parametrize(
    ("program", "timeout", "message"),
    [
        ("import time; time.sleep(600)", 0.3, "no reply in 0.3 s"),
        ("input(); raise SystemExit('out of cheese')", 30, r"(?s)exit code 1.*out of cheese"),
        ("input(); print('[1] 0.5', flush=True); input()", 30, r"'\[1\] 0.5', which is no reply"),
        ("""input(); print('{"outputs": [1]}', flush=True); input()""", 30, "gave 1 outputs"),
        (
            """input(); print('{"outputs": [1, 2]}\\n' * 2, flush=True); input()""",
            30,
            "without being asked",
        ),
    ],
)
def test_a_process_that_misbehaves_is_named_and_ended(program, timeout, message):
    before = psutil.Process().children()
    with python(program, timeout) as target, pytest.raises(TargetError, match=message):
        draw(target), draw(target)
    assert set(psutil.Process().children()) <= set(before)


def test_a_program_that_does_not_exist():
    with pytest.raises(TargetError, match="cannot be started"):
        draw(CommandTarget("no-such-program --flag"))


def test_a_program_that_dies_on_an_empty_table_is_told_so():
    with python("input()") as target:
        for data in ([], [1.0]):
            with pytest.raises(TargetError, match="ended with exit code") as caught:
                draw(target, data)
            assert ("empty table" in str(caught.value)) == (not data)
