"""No flag is ignored without a word."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from dpaudit import InputError
from dpaudit.audit.cli.jobs.job import AttackJob
from dpaudit.audit.runtime.targets import load_target

SCORES = Path(__file__).parents[3] / "examples" / "data" / "scores.csv"


@dataclass(frozen=True, kw_only=True)
class Example(AttackJob):
    target: str | None = None
    runs: int | None = None
    forgotten: bool = False

    def audit(self, inputs):
        def audit(target, runs, seed=None, attacks=()):
            return [score(target()) for score in attacks]

        return partial(audit, self.target and load_target(self.target), self.runs)


def test_a_flag_that_is_neither_read_nor_taken_is_found():
    job = Example(runs=5, seed=1, forgotten=True, workers=2, black_box=True)
    assert job.prepare().unused == ["workers", "black_box", "forgotten"]


def test_a_command_tells_of_a_flag_without_effect(cli):
    outcome = cli("scores", SCORES, "--design", "independent", "--delta", 1e-5, "--workers", 2)
    assert (outcome.code, outcome.err) == (0, "warning: --workers has no effect on this audit.\n")


def test_an_attack_knows_the_classes_of_the_target_beside_it(tmp_path):
    (tmp_path / "kinds.py").write_text("class Count: pass")
    (tmp_path / "release.py").write_text(
        "from kinds import Count\nclass Own(Count): pass\n"
        "def release(): return Own()\ndef own(output): return isinstance(output, Own)"
    )
    (tmp_path / "attack.py").write_text(
        "from kinds import Count\ndef score(output): return isinstance(output, Count)"
    )
    attacks = [f"{tmp_path}/release.py:own", f"{tmp_path}/attack.py:score"]
    job = Example(target=f"{tmp_path}/release.py:release", attack=attacks)
    assert job.prepare().audit() == [True, True]


def test_an_attack_that_would_not_be_run_is_refused():
    with pytest.raises(InputError, match="--attack"):
        Example(attack=["math:sqrt"]).prepare(lambda job, inputs: lambda seed: None)
