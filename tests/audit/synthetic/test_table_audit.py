import json

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, InputError, audit_synthetic_table
from dpaudit.audit.runtime.clock import current_clock
from dpaudit.audit.synthetic.table.risks import VERBATIM, excess

KINDS = ("membership", "attribute_inference", "singling_out")


def population(rows, seed):
    rng = np.random.default_rng(seed)
    weight = rng.normal(75, 12, rows)
    return pd.DataFrame(
        {
            "weight": np.where(rng.random(rows) < 0.1, np.nan, weight),
            "born": pd.Timestamp("1950-01-01")
            + pd.to_timedelta(rng.integers(20_000, size=rows), "D"),
            "town": rng.choice(
                ["Aix", "Bath", "Cork", "Rarotonga"], rows, p=[0.5, 0.3, 0.195, 0.005]
            ),
            "score": rng.integers(1000, size=rows),
            "heavy": weight + rng.normal(0, 5, rows) > 80,
        }
    )


REAL, HOLDOUT, FRESH = population(1200, 1), population(600, 2), population(1000, 3)


def audit(synthetic, holdout=HOLDOUT, **options):
    return audit_synthetic_table(synthetic, REAL, Claim(epsilon=1), holdout=holdout, **options)


@pytest.fixture(scope="module")
def fresh():
    return audit(FRESH)


def test_risk_is_anonymeters():
    assert excess(0.7, 0.6) == pytest.approx(0.25)


def test_a_fresh_sample_of_the_population_shows_no_risk_and_full_utility(fresh):
    assert (fresh.verdict, fresh.exit_code, fresh.epsilon_lower) == (None, 0, None)
    assert [fresh.details[kind][0]["risk_interval"][0] for kind in KINDS] == [0, 0, 0]
    assert fresh.auc == pytest.approx(0.5, abs=0.05)
    scores = fresh.details["utility"]["prediction"]
    # These are rounded to 0.05, so equal scores may lie a step apart.
    for training in ("train_synthetic_test_real", "train_real_test_synthetic"):
        assert scores[training]["auc"] == pytest.approx(scores["real_on_real"]["auc"], abs=0.051)
    assert scores["real_on_real"]["auc"] > 0.85
    assert any("closest record proves nothing" in note for note in fresh.notes)


def test_each_figure_stands_beside_what_the_claim_allows(fresh):
    for risk in (risk for kind in KINDS for risk in fresh.details[kind]):
        control = risk["control_interval"][1]
        assert risk["allowed"] == pytest.approx(min(np.e * control, 1 - (1 - control) / np.e))


def test_a_copy_written_another_way_is_at_full_risk_and_inconclusive():
    copy = REAL.assign(
        born=REAL["born"].dt.strftime("%Y-%m-%d"),
        score=REAL["score"].astype(str),
        heavy=REAL["heavy"].astype(int),
        town=REAL["town"].str.upper().str.replace("A", "\N{FULLWIDTH LATIN CAPITAL LETTER A}")
        + ".",
    )
    report = audit(copy)
    assert min(report.details[kind][0]["risk_interval"][0] for kind in KINDS) > 0.9
    assert (report.verdict, report.exit_code) == ("inconclusive", 3)
    assert {risk["attack"]: risk["success"] for risk in report.details["membership"]}[VERBATIM] == 1
    assert "better than the claim allows" in report.details["inconclusive"][0]
    assert "Rarotonga" not in json.dumps(report.to_dict())


def test_a_few_lightly_changed_rows_show_at_a_low_false_positive_rate():
    leaked = REAL[:120].assign(weight=REAL["weight"][:120] + 0.05, score=REAL["score"][:120] + 1)
    loose, strict = audit(pd.concat([FRESH, leaked])).measurements
    assert loose.tpr == pytest.approx(0.11, abs=0.02)
    assert strict.tpr_interval[0] > strict.allowed_tpr


def test_shuffled_columns_keep_their_marginals_and_lose_the_rest():
    rng = np.random.default_rng(0)
    shuffled = REAL.assign(heavy=rng.permutation(REAL["heavy"])).query("town != 'Rarotonga'")
    found = audit(shuffled, secrets=["heavy"]).details["utility"]
    distances = {
        tuple(one["columns"]): one["distance"] for one in found["marginals"] + found["pairs"]
    }
    assert distances["town",] == distances["heavy",] == 0 < 0.2 < distances["weight", "heavy"]
    assert found["prediction"]["train_synthetic_test_real"]["auc"] < 0.7


def test_utility_tells_no_exact_share_of_the_real_table():
    def utility(real):
        synthetic = FRESH[["town", "heavy"]].assign(heavy=True)
        return audit_synthetic_table(synthetic, real, holdout=HOLDOUT).details["utility"]

    # Beside a column that is always true, the distance is the share of real rows that are not.
    changed = REAL.copy()
    changed.loc[0, ["town", "heavy"]] = "Ulm", not REAL["heavy"][0]
    first, second = utility(REAL), utility(changed)
    assert first["marginals"] == second["marginals"]
    assert first["rare_categories"] == second["rare_categories"]
    assert first["marginals"][1]["distance"] == pytest.approx(1 - REAL["heavy"].mean(), abs=0.025)
    assert first["prediction"]["guessing"]["accuracy"] == 0.5


def test_lost_categories_are_counted_in_fives():
    real = REAL[["town"]].copy()
    real.loc[:11, "town"] = [f"Hamlet {n}" for n in range(12)]
    found = audit_synthetic_table(FRESH, real, holdout=HOLDOUT).details["utility"]
    assert (found["rare_categories"]["count"], found["rare_categories"]["lost"]) == (10, 10)


def test_other_columns_are_left_out_with_a_warning():
    report = audit(FRESH[["score", "weight"]].assign(town_Aix=1), label="score")
    assert any("lacks 'born', 'town' and 'heavy'" in warning for warning in report.warnings)
    assert "town_Aix" not in report.to_json()
    assert report.details["utility"]["prediction"]["real_on_real"]["r2"] < 0.05


def test_categories_in_a_code_of_their_own_are_flagged():
    report = audit(FRESH[["town"]].map({"Aix": "t0", "Bath": "t1"}.get))
    assert any("'town' are not written like the real" in warning for warning in report.warnings)


def test_a_control_from_another_population_is_flagged():
    report = audit(FRESH[["score"]], HOLDOUT.assign(score=HOLDOUT["score"] // 2))
    assert any("differ from the real ones in 'score'" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("synthetic", "options", "words"),
    [
        (FRESH[:0], {}, "no rows"),
        (FRESH.add_prefix("x"), {}, "none of the real table's columns"),
        (FRESH.to_numpy(), {}, "DataFrame"),
        (FRESH, {"holdout": REAL[:300]}, "never saw"),
        (FRESH, {"secrets": ["salary"]}, "no audited column"),
    ],
)
def test_bad_input_names_its_cause(synthetic, options, words):
    with pytest.raises(InputError, match=words):
        audit(synthetic, **options)


def test_single_rows_are_measured_with_wide_intervals():
    report = audit_synthetic_table(FRESH[:1], REAL[:1], holdout=HOLDOUT[:1])
    assert report.details["membership"][0]["risk_interval"] == [0, 1]


@pytest.mark.parametrize(
    ("stage", "exit_code"), [("membership inference", 3), ("singling out", 3), ("utility", 0)]
)
def test_a_stopped_audit_passes_only_if_it_has_tried_every_attack(stage, exit_code):
    def stop(reached, *_):
        if reached == stage:
            current_clock().deadline = 0

    report = audit(FRESH, time_limit=600, progress=stop)
    assert (report.exit_code, report.details.get("utility")) == (exit_code, None)
    assert "time limit" in report.notes[0]


def test_a_copy_that_was_seen_before_the_deadline_is_reported():
    def stop(reached, *_):
        if reached == "attribute inference":
            current_clock().deadline = 0

    report = audit(REAL, time_limit=600, progress=stop)
    assert report.details["membership"][0]["risk"] > 0.9
    assert any("better than the claim" in reason for reason in report.details["inconclusive"])
