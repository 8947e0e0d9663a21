"""Noise that is the same in every fresh run is a violation, and no other use of a seed is."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dpaudit
from dpaudit import Claim
from tests.audit.seeds.zoo import AGES, FIXED, HARMLESS, HEADER, source

FLAGS = "--epsilon", 1, "--seed", 1, "--confidence", 0.999, "--json"
SEEDING = {
    "module": "default_rng(42)",
    "global": "np.random.seed(0)",
    "python": "random.seed('a')",
    "each call": "default_rng(7)",
    "first call": "default_rng(5)",
    "beside fresh dither": "default_rng(42)",
}


@pytest.fixture
def mechanism(cli, tmp_path):
    """Audits `f`, which adds `noise` to a count, in a file that starts with `setup`."""
    data = tmp_path / "ages.csv"
    pd.DataFrame({"age": AGES}).to_csv(data, index=False)

    def audit(setup, noise, *flags):
        file = tmp_path / "release.py"
        file.write_text(source(setup, noise))
        workers = () if "--workers" in flags else ("--workers", 1)
        return cli(
            "mechanism", f"{file}:f", "--data", data, *FLAGS, "--runs", 3000, *workers, *flags
        )

    return audit


def causes(outcome):
    return [finding["cause"] for finding in outcome.json["findings"]]


@pytest.mark.parametrize("name", FIXED)
def test_fixed_noise_is_a_violation_unless_the_seed_is_secret(mechanism, name):
    outcome = mechanism(*FIXED[name])
    assert (outcome.code, causes(outcome)) == (1, ["randomness"]), outcome.out
    assert outcome.json["runs"] <= 3000
    finding = outcome.json["findings"][0]
    if name in SEEDING:
        assert SEEDING[name] in finding["code"]
        assert finding["code"] in source(*FIXED[name]).split("\n")[finding["location"]["line"] - 1]
    secret = mechanism(*FIXED[name], "--secret-seed")
    assert secret.code == 0, secret.out
    assert secret.json["provenance"]["target_sha256"] is None


@pytest.mark.parametrize("name", HARMLESS)
def test_a_seed_that_does_not_fix_the_noise_is_no_finding(mechanism, name):
    outcome = mechanism(*HARMLESS[name])
    assert outcome.code == 0, outcome.out


@pytest.fixture
def keyed(cli, tmp_path, monkeypatch):
    """Audits a count whose function has these further parameters, and this generator."""
    monkeypatch.chdir(tmp_path)
    Path("ages.csv").write_text("age\n30\n40\n50\n")

    def audit(parameters, generator, *flags):
        body = f"def f(x, {parameters}):\n    return len(x) + ({generator}).laplace()\n"
        Path("release.py").write_text(HEADER + body)
        flags = *FLAGS, "--runs", 500, "--workers", 1, *flags
        return cli("mechanism", "release.py:f", "--data", "ages.csv", *flags)

    return audit


@pytest.mark.parametrize("key", ["918273", "918_273", "0x9f3ac1", "hunter"])
def test_a_secret_seed_among_the_arguments_stays_out_of_the_report(keyed, key):
    generator = "np.random.default_rng(list(str(key).encode()))"
    outcome = keyed("key", generator, "--arg", f"key={key}", "--secret-seed")
    assert outcome.code == 0 and key not in outcome.out


@pytest.mark.parametrize(
    ("parameter", "generator", "code"),
    [
        ("rng=np.random.default_rng(0)", "rng", 1),
        ("rng=None", "rng or np.random.default_rng(0)", 1),
        ("rng=7", "np.random.default_rng(rng)", 1),
        ("rng=None", "np.random.default_rng(rng)", 0),
        ("rng=None", "rng", 0),
    ],
)
def test_the_audits_own_generator_does_not_hide_a_seeded_default(keyed, parameter, generator, code):
    outcome = keyed(parameter, generator)
    assert (outcome.code, causes(outcome)) == (code, ["randomness"] * code)


def test_replay_takes_a_fix_that_removes_the_seed_parameter(keyed, cli):
    Path("report.json").write_text(keyed("key", "np.random.default_rng(key)", "--arg", "key=5").out)
    keyed("rng", "rng")
    assert cli("replay", "report.json", "--workers", 1, "--seed", 0).code == 0


def test_other_faults_are_found_in_the_same_run(mechanism):
    outcome = mechanism("rng = np.random.default_rng(42)", "rng.laplace(scale=0.3)")
    assert causes(outcome) == ["noise", "randomness"]


def test_among_several_fixed_seeds_no_line_is_blamed(mechanism):
    setup = "order = np.random.default_rng(1)\nrng = np.random.default_rng(2)"
    outcome = mechanism(setup, "rng.laplace() + 0 * order.random()")
    assert [(one["cause"], one["location"]) for one in outcome.json["findings"]] == [
        ("randomness", None)
    ]


def test_a_fixed_seed_is_found_at_any_epsilon(mechanism):
    outcome = mechanism("rng = np.random.default_rng(1)", "rng.laplace(0, 0.05)", "--epsilon", 20)
    assert causes(outcome) == ["randomness"]


@pytest.mark.parametrize(("noise", "found"), [("native(0)", []), ("0", ["noise", "randomness"])])
def test_native_noise_that_is_nearly_always_zero_is_not_taken_for_none(mechanism, noise, found):
    setup = (
        "import opendp.prelude as dp; dp.enable_features('contrib')\n"
        "space = dp.atom_domain(T=int), dp.absolute_distance(T=int)\n"
        "native = dp.m.make_laplace(*space, scale=0.1)"
    )
    dither = "np.random.default_rng(0).uniform(0, 0.1)"
    outcome = mechanism(setup, f"{noise} + {dither}", "--epsilon", 10 if not found else 1)
    assert causes(outcome) == found


@pytest.mark.parametrize("name", ["each call", "beside fresh dither"])
def test_workers_give_the_same_report(mechanism, name):
    alone, shared = (mechanism(*FIXED[name], "--workers", n).json for n in (1, 2))
    assert alone["measurements"] == shared["measurements"]


def test_a_secret_seed_does_not_excuse_two_generators_that_share_it(mechanism):
    setup = "a, b = np.random.default_rng(1), np.random.default_rng(1)"
    assert mechanism(setup, "a.laplace() - b.laplace()", "--secret-seed").code == 1


def test_replay_shows_whether_the_seed_is_gone(mechanism, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (report := tmp_path / "report.json").write_text(mechanism(*FIXED["module"]).out)
    assert cli("replay", report, "--workers", 1, "--seed", 0).code == 1
    file = tmp_path / "release.py"
    file.write_text(file.read_text().replace("42", ""))
    assert cli("replay", report, "--workers", 1, "--seed", 0).code == 0


def test_a_seed_that_only_the_caller_set_is_no_part_of_the_target():
    state = np.random.get_state()
    np.random.seed(0)
    try:
        report = dpaudit.audit_mechanism(
            lambda x: len(x) + np.random.laplace(), AGES, Claim(1), runs=2000, seed=1, workers=1
        )
    finally:
        np.random.set_state(state)
    assert report.verdict == "not_refuted"


def test_a_seed_of_unknown_origin_is_neither_blamed_nor_cleared():
    def audit(rng):
        return dpaudit.audit_mechanism(
            lambda x: len(x) + rng.laplace(), AGES, Claim(1), runs=2000, seed=1, workers=1
        )

    assert audit(np.random.default_rng(20240101)).findings[0].cause == "randomness"
    assert audit(np.random.default_rng()).verdict == "not_refuted"
    unknown = audit(np.random.default_rng(int(np.pi * 1e8)))
    assert unknown.verdict == "inconclusive" and "--secret-seed" in str(unknown)


def test_a_script_that_seeds_the_global_generators_and_audits_itself(tmp_path):
    (script := tmp_path / "script.py").write_text(
        HEADER
        + textwrap.dedent(
            """
            import dpaudit
            def audit(f):
                report = dpaudit.audit_mechanism(f, [1.0, 2.0], dpaudit.Claim(1), runs=1000,
                                                 seed=1, workers=1, confidence=0.999)
                print(report.verdict)
            with_numpy = lambda x: len(x) + np.random.laplace()
            audit(with_numpy)
            audit(with_numpy)
            np.random.seed(1234); np.random.rand(2000); random.seed(99)
            audit(with_numpy)
            audit(lambda x: len(x) + random.expovariate(1) - random.expovariate(1))
            """
        )
    )
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["not_refuted", "not_refuted", "violated", "violated"]


@pytest.mark.parametrize(("seed", "code"), [("1", 1), ("", 0)])
def test_a_program_that_ignores_the_seed_that_it_is_sent(cli, tmp_path, seed, code):
    (program := tmp_path / "count.py").write_text(
        f"import json, random, sys\nrandom.seed({seed})\nfor line in sys.stdin:\n"
        "    request = json.loads(line)\n"
        "    noise = lambda: random.expovariate(0.5) - random.expovariate(0.5)\n"
        "    outputs = [len(request['data']) + noise() for _ in range(request['size'])]\n"
        "    print(json.dumps({'outputs': outputs}), flush=True)\n"
    )
    (data := tmp_path / "ages.csv").write_text("age\n30\n40\n50\n")
    outcome = cli(
        "mechanism",
        "--command",
        f"{sys.executable} {program}",
        "--data",
        data,
        *FLAGS,
        "--runs",
        2000,
        "--workers",
        1,
    )
    assert (outcome.code, causes(outcome)) == (code, ["randomness"] * code)


OTHERS = """
rng = np.random.default_rng(42)

def service(values):
    noise = list(rng.laplace(scale=3, size=3))
    return lambda rows: values[rows].sum() + noise.pop() if noise else None

def generator(table):
    counts = np.array([(table.sex == sex).sum() for sex in "FM"]) + rng.laplace(size=2)
    return pd.DataFrame({"sex": np.repeat(["F", "M"], counts.clip(0, 99).round().astype(int))})

class Model:
    def __init__(self, share):
        self.share = share
    def predict_proba(self, x):
        return np.tile([1 - self.share, self.share], (len(x), 1))

def train(x, y):
    return Model(1 / (1 + np.exp(-((y == 1).sum() + rng.laplace()) / 100)))
"""


@pytest.mark.parametrize(
    "command",
    [
        "averaging {file}:service --column ill --runs 3000",
        "reconstruct {file}:service --secret ill --runs 3000",
        "synthetic {file}:generator --column sex --runs 400",
        "model {file}:train --column age --label ill --shadows 4",
    ],
)
def test_every_audit_of_a_function_judges_the_seed(cli, tmp_path, command):
    (file := tmp_path / "targets.py").write_text(HEADER + OTHERS)
    table = pd.DataFrame({"age": AGES, "sex": list("FM") * 20, "ill": np.arange(40) % 3 // 2})
    table.to_csv(data := tmp_path / "t.csv", index=False)
    words = [*command.format(file=file).split(), "--data", data, *FLAGS, "--workers", 1]
    assert causes(cli(*words)) == ["randomness"]
    assert cli(*words, "--secret-seed").code == 0
