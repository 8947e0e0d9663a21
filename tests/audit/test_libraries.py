"""Real libraries and other languages. Their noise takes no seed, so the confidence is strict."""

import importlib.util
import random
import secrets
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, audit_mechanism

EXAMPLES = Path(__file__).parents[2] / "examples"
NEIGHBOURS = {"opendp": "add-remove", "pydp": "add-remove", "diffprivlib": "replace"}


@pytest.fixture
def audit(cli, tmp_path):
    (tmp_path / "ages.csv").write_text("age\n34\n71\n28\n66\n45\n")
    flags = ["--data", tmp_path / "ages.csv", "--epsilon", 1, "--runs", 1500, "--workers", 1]
    return lambda *more: cli("mechanism", *flags, *more, "--confidence", 0.99999, "--seed", 0)


def example(library, name):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    return f"{EXAMPLES}/libraries/with_{library}.py:{name}", "--neighbours", NEIGHBOURS[library]


@pytest.mark.parametrize("name", ["count", "total", "mean"])
@pytest.mark.parametrize("library", NEIGHBOURS)
def test_a_librarys_correct_statistics_spend_their_claim(audit, library, name):
    outcome = audit(*example(library, name), "--json", "--runs", 600)
    assert outcome.code == 0
    assert outcome.json["details"]["bill"]["epsilon"] == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("library", NEIGHBOURS)
def test_a_claim_that_is_3_percent_too_low_is_refuted_at_its_line(audit, library):
    outcome = audit(*example(library, "total"), "--json", "--epsilon", 0.97)
    assert outcome.code == 1
    assert outcome.json["findings"][0]["location"]["file"].endswith(f"with_{library}.py")


def test_a_list_of_keys_in_the_datas_order_is_to_be_sorted():
    def counts(table, rng):
        keys = dict.fromkeys([*(key for key in table["key"] if key in ("a", "b")), "a", "b"])
        return [(key, (table["key"] == key).sum() + rng.laplace()) for key in keys]

    table = pd.DataFrame({"key": list("aab")})
    for black_box in (False, True):
        report = audit_mechanism(
            counts, table, Claim(epsilon=1), runs=400, black_box=black_box, seed=1, workers=1
        )
        assert report.findings[0].remedy.startswith("Sort the keys")


@pytest.fixture
def seeded_system(monkeypatch):
    """The test repeats, though the audit still cannot reseed diffprivlib's noise."""
    stream = random.Random(0)

    class Seeded(random.SystemRandom):
        def random(self):
            return stream.random()

        def getrandbits(self, bits):
            return stream.getrandbits(bits)

    monkeypatch.setattr(secrets, "SystemRandom", Seeded)


def test_diffprivlibs_bounds_from_the_data_are_caught(audit, seeded_system):
    assert audit(*example("diffprivlib", "mean_without_bounds")).code == 1


@pytest.mark.parametrize("name", ["count", "total"])
def test_diffprivlibs_clamp_to_the_size_is_caught_and_replace_suggested(audit, seeded_system, name):
    target, *_ = example("diffprivlib", name)
    outcome = audit(target, "--json", "--runs", 4000)
    assert outcome.code == 1
    assert "--neighbours replace" in outcome.json["findings"][0]["remedy"]


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
@pytest.mark.parametrize(("argument", "code"), [("", 0), ("unclipped", 1)])
def test_a_mean_in_r(audit, argument, code):
    command = f"Rscript '{EXAMPLES}/languages/mean.R' {argument}"
    assert audit("--command", command, "--neighbours", "replace").code == code


def test_noise_that_is_drawn_on_zero_and_reshaped_is_billed():
    """As dpmm's MST draws it. The true ε is 2."""
    dp = pytest.importorskip("opendp.prelude")
    dp.enable_features("contrib")
    laplace = dp.m.make_laplace(
        dp.atom_domain(T=float, nan=False), dp.absolute_distance(T=float), 0.5
    )

    def synthesize(ages, rng):
        counts = np.histogram(ages.clip(0, 99), 2, (0, 100))[0]
        weights = (counts + np.array([laplace(0.0) for _ in counts]).reshape(2)).clip(1)
        return rng.choice(2, 200, p=weights / weights.sum())

    report = audit_mechanism(
        synthesize, np.arange(100.0), Claim(epsilon=1), runs=600, seed=1, workers=1
    )
    assert report.details["bill"]["epsilon"] == pytest.approx(2, abs=0.01)
