"""A user's own attacks, beside the built-in ones."""

import json
import zlib

import numpy as np
import pytest

from dpaudit import Claim, InputError, Verdict, audit_mechanism, replay
from tests.audit.mechanism.zoo import AGES

PURE = Claim(epsilon=1)
OPTIONS = {"runs": 3000, "seed": 0, "workers": 1, "confidence": 0.999}


def checksum(value):
    return zlib.crc32(repr(float(value)).encode()) % 2


def honest(values, rng):
    return len(values) + rng.laplace(scale=2)


def with_a_back_door(values, rng):
    """Each value is as likely as with honest noise, but its checksum tells the table's size."""
    while checksum(value := honest(values, rng)) != len(values) % 2:
        pass
    return value


def batch_with_a_back_door(values, rng, size):
    return np.array([with_a_back_door(values, rng) for _ in range(size)])


def minus_checksum(value):
    return -checksum(value)


def audit(release, *attacks, **options):
    return audit_mechanism(release, AGES, PURE, attacks=attacks, **OPTIONS | options)


@pytest.mark.parametrize(
    ("release", "attack"), [(with_a_back_door, checksum), (batch_with_a_back_door, minus_checksum)]
)
def test_an_attack_catches_a_leak_that_the_built_in_ones_miss(release, attack):
    assert audit(release).verdict is Verdict.NOT_REFUTED
    (finding,) = audit(release, np.sin, attack).findings
    assert f"the attack {attack.__name__} " in finding.measurement.attack


def test_a_correct_mechanism_stands_and_a_useless_attack_hides_no_leak():
    assert audit(honest, checksum, float).verdict is Verdict.NOT_REFUTED
    (finding,) = audit(lambda values, rng: len(values) + rng.laplace(scale=0.3), checksum).findings
    assert finding.cause == "noise"
    assert "checksum" not in finding.measurement.attack


def test_a_replay_needs_the_attack_that_made_the_finding():
    report = audit(with_a_back_door, checksum)
    with pytest.raises(InputError, match="your attack checksum"):
        replay(report, with_a_back_door, AGES)
    assert replay(report, with_a_back_door, AGES, attacks=[checksum], runs=400, workers=1).findings


@pytest.mark.parametrize(
    ("attack", "words"),
    [
        (lambda value: value["total"], "<lambda> fails on an output of type float with TypeError"),
        (lambda value: 1 // (value > 5), "fails .* ZeroDivisionError"),
        (lambda value: "0.5", "returns a str"),
        (lambda value: None, "returns a NoneType"),
        (lambda value: np.ones(2), "returns a ndarray"),
        (lambda value: np.nan, "gives NaN"),
        ("attacks.py:score", "list of functions"),
    ],
)
def test_a_faulty_attack_is_bad_input_and_never_an_output(attack, words):
    with pytest.raises(InputError, match=words):
        audit(honest, attack)


def test_an_attack_from_a_file_runs_on_workers_and_replays(cli, tmp_path):
    (data := tmp_path / "ages.csv").write_text("age\n20\n30\n")
    (attack := tmp_path / "attack.py").write_text("def last_digit(n):\n    return n % 10\n")
    (release := tmp_path / "release.py").write_text(
        "def count(ages, rng):\n    return 10 * int(rng.integers(10**5)) + len(ages) % 10\n"
    )
    files = (f"{release}:count", "--data", data, "--attack", f"{attack}:last_digit")
    outcome = cli("mechanism", *files, "--epsilon", 1, "--runs", 150, "--workers", 2, "--json")
    assert outcome.json["findings"][0]["witness"]["attack"] == "last_digit"
    assert "one process" not in json.dumps(outcome.json["notes"])
    (report := tmp_path / "report.json").write_text(outcome.out)
    assert cli("replay", report, "--workers", 1).code == 1
