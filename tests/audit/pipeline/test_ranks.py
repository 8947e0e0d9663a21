"""A few of each kind. The zoo benchmark runs all of `rank_cases`."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from dpaudit import audit_training, theory
from dpaudit.audit.core.errors import InputError, TargetError
from tests.audit.pipeline.cases import SCRIPTS, Pipeline
from tests.audit.pipeline.rank_cases import CLIENT, EVERYONE, NO_DATA, TWO, USUAL

# With a limit that the script never reaches, it is not run once more by itself.
REPLAYS_ONLY = {"max_steps": 10}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands over orphans")
def test_spawned_ranks_that_each_add_a_share_are_cleared():
    report = Pipeline("ranks.py spawn shares", USUAL, None, NO_DATA | REPLAYS_ONLY).check()
    assert (report.details["ranks"], report.details["steps"]) == (2, 10)
    assert report.details["bill"]["places"][0]["noise_multiplier"] == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("variant", "cause", "words"),
    [
        ("no_noise", "noise", "None of the 2 ranks adds noise"),
        ("same_seed", "randomness", "another rank's"),
        ("no_shards", "sampling", "shards overlap"),
    ],
)
def test_faults_of_ranks(variant, cause, words):
    report = Pipeline(f"ranks.py {variant}", USUAL, cause, TWO | NO_DATA | REPLAYS_ONLY).check()
    assert words in report.findings[0].message


def test_shards_that_overlap_in_a_few_rows():
    Pipeline("ranks.py shards_overlap", USUAL, "sampling", TWO | REPLAYS_ONLY).check()


def test_shares_that_are_joined_out_of_sight_are_not_accused():
    arguments = f"--nproc-per-node 2 {SCRIPTS / 'ranks.py'} gathered shares"
    report = Pipeline(f"torchrun {arguments}", USUAL, None, REPLAYS_ONLY, Path()).audit()
    assert report.verdict == "inconclusive"
    assert "all_reduce" in report.details["inconclusive"][0]


def test_clients_shares_count_as_their_total_unless_one_is_saved():
    shares = Pipeline("clients.py shares", USUAL, None, CLIENT)
    assert shares.check().details["bill"]["epsilon"] == pytest.approx(USUAL.epsilon(1e-5), rel=0.02)
    assert (
        replace(shares, command="clients.py shares saves_shares").audit().verdict != "not_refuted"
    )


def test_a_round_that_loses_a_client_is_not_filled_up_from_the_next():
    """On this seed, totals that mix two rounds would look like a move past the clip norm."""
    assert Pipeline("clients.py shares everyone", EVERYONE, None, CLIENT).audit(4).verdict == (
        "not_refuted"
    )


def test_a_mean_of_the_clients_weights_is_cleared():
    Pipeline("clients.py everyone mean_of_weights", EVERYONE, None, CLIENT).check()


@pytest.mark.parametrize(("variant", "cause"), [("", None), ("wrong_count", "noise")])
def test_flowers_simulation(variant, cause, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    pytest.importorskip("flwr.simulation")
    options = CLIENT | REPLAYS_ONLY  # Ray is then never started.
    Pipeline(f"with_flower.py {variant}", theory.gdp(3**0.5 / 4), cause, options).check()


def test_a_script_that_reads_its_rank_is_told_of_the_flag(tmp_path):
    (script := tmp_path / "train.py").write_text("import os\nos.environ['RANK']")
    with pytest.raises(TargetError, match="--processes N"):
        audit_training(script)
    with pytest.raises(InputError, match="at least 1"):
        audit_training(script, processes=0)
    with pytest.raises(InputError, match="in the place of torchrun"):
        audit_training("torchrun", processes=2)
