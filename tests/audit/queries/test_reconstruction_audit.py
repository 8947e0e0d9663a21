from functools import partial

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, InputError, audit_reconstruction
from tests.audit.queries import zoo


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"ward": np.arange(rows) // 4, "age": rng.integers(20, 80, rows)})
    table["diabetes"] = rng.choice(["yes", "no"], rows, p=[0.3, 0.7])
    table["ill"] = np.where(
        rng.random(rows) < np.where(table.diabetes == "yes", 0.84, 0.28), "yes", "no"
    )
    table["blood"] = rng.choice(["A", "B", "O"], rows)
    return table


TABLE = patients(400, 0)
COUNTS = TABLE.groupby(["ward", "ill"]).size().rename("count").reset_index()
CORRELATION = {"where": {"diabetes": "yes"}, "value": "yes", "times": 3}


def live(service, secret="ill", runs=1000, **options):
    options = {"seed": 1, "workers": 1, "time_limit": 1e6, "runs": runs, **options}
    return audit_reconstruction(service, TABLE, Claim(epsilon=1), secret=secret, **options)


def standard_error(share, rows=400):
    return np.sqrt(share * (1 - share) / rows)


def published(counts=COUNTS, data=TABLE, secret="ill", **options):
    return audit_reconstruction(counts, data, secret=secret, **{"noise_scale": 0, **options})


@pytest.mark.parametrize(
    "service",
    [
        zoo.per_query,
        zoo.free_new_queries,
        zoo.resets_after_refusal,
        zoo.least_size_only,
        zoo.refuses_lookalikes,
    ],
    ids=lambda service: service.__name__,
)
def test_a_broken_service_gives_up_the_column(service):
    report = live(service)
    assert [finding.cause for finding in report.findings] == [zoo.BROKEN[service]]
    assert report.details["accuracy"] >= 0.99
    assert report.details["baseline"] == (TABLE.ill == "no").mean()
    assert len(report.details["exposed_rows"]) >= 0.9 * len(TABLE)


@pytest.mark.parametrize(
    "service",
    [zoo.enforced, zoo.randomized_response, zoo.noisy_copy, zoo.per_row_budget, zoo.shrinking],
    ids=lambda service: service.__name__,
)
def test_a_correct_service_exposes_nobody(service):
    report = live(service)
    assert report.verdict == "not_refuted"
    right, allowed = report.details["accuracy"], report.details["allowed_accuracy"]
    assert right <= allowed + 3 * standard_error(allowed)
    assert not report.details["exposed_rows"]
    # The posterior is calibrated on a rehearsal with as many rows, which adds as much error again.
    error = np.sqrt(2) * standard_error(right)
    assert np.mean(report.details["posterior"]) == pytest.approx(right, abs=3 * error)


def test_inference_from_correlation_is_no_violation():
    report = live(zoo.enforced, auxiliary=patients(2000, 1).drop(columns="ward"))
    assert report.verdict == "not_refuted"
    assert report.details["baseline"] > 1 / (1 + np.exp(-1))


@pytest.mark.parametrize(
    "service", [zoo.per_query, lambda values: lambda rows: values[rows].sum() + np.random.laplace()]
)
def test_categories_are_recovered_whether_or_not_the_service_clips(service):
    assert live(service, "blood").details["accuracy"] >= 0.99


def test_overspending_that_reconstructs_little_is_still_caught():
    report = live(partial(zoo.enforced, answers=10, scale=1.5), runs=3000)
    assert report.verdict == "violated"
    assert report.details["accuracy"] < 0.7


def test_published_counts_get_figures_and_no_verdict(tmp_path):
    report = published(posteriors=tmp_path / "posteriors.csv")
    alike = TABLE.groupby("ward").ill.transform("nunique") == 1
    assert report.verdict is None
    assert report.details["exposed_rows"] == np.flatnonzero(alike).tolist()
    share = (TABLE.ill == "yes").groupby(TABLE.ward).transform("mean")
    assert pd.read_csv(tmp_path / "posteriors.csv")["P(yes)"].tolist() == pytest.approx(
        share, abs=0.02
    )


def test_a_cross_tabulation_says_the_same_as_a_list_even_without_the_secret():
    pairs = TABLE[::2]
    wide = pd.crosstab(pairs.ward, pairs.blood, margins=True, margins_name="Total").reset_index()
    long = pairs.groupby(["ward", "blood"]).size().unstack(fill_value=0).stack().rename("count")
    listed = published(long.reset_index(), pairs, "blood").details
    blind = published(wide, pairs.drop(columns="blood"), "blood").details
    assert blind["exposed_rows"] == listed["exposed_rows"] != []
    assert blind["accuracy"] is None


def test_conditions_take_ranges():
    counts = pd.DataFrame({"age": ["<22", "78+", "22-77"], "ill": "yes", "count": [0, 0, None]})
    report = published(
        counts,
        TABLE.drop(columns="ill")
        .assign(ill=["no"] * 399 + ["yes"])
        .assign(age=np.r_[TABLE.age[:-1], 50]),
        knowledge={"distribution": {"shares": {"yes": 0.5}}},
    )
    ages = TABLE.age[:-1]
    assert report.details["exposed_rows"] == np.flatnonzero((ages < 22) | (ages >= 78)).tolist()
    assert "no number were left out." in report.warnings[0]


def known_rows(rows):
    return [{"rows": [row], "value": TABLE.ill[row]} for row in rows]


@pytest.mark.parametrize(
    "options",
    [
        {"knowledge": {"correlation": [CORRELATION]}},
        {"knowledge": {"distribution": [{"where": {"diabetes": "yes"}, "shares": {"yes": 0.84}}]}},
        {"knowledge": {"known": known_rows(row for row in range(400) if row % 4 < 2)}},
        {"auxiliary": patients(2000, 1).drop(columns="ward")},
    ],
    ids=["correlation", "distribution", "known rows", "auxiliary table"],
)
def test_each_kind_of_knowledge_improves_recovery(options):
    informed = published(**options).details
    error = standard_error(informed["accuracy"], informed["scored_rows"])
    assert (
        informed["accuracy"]
        > max(published().details["accuracy"], informed["baseline"]) + 2 * error
    )


def test_rules_and_totals_are_propagated():
    data = pd.DataFrame({"age": [5, 9, 40, 50, 60], "ill": [0, 0, 1, 1, 0]})
    counts = pd.DataFrame({"age": ["<55"], "ill": [1], "count": [2]})
    rule, total = {"where": {"age": "<18"}, "never": 1}, {"value": 1, "count": 2}
    for knowledge, exposed in [({}, []), ({"rule": rule}, [2, 3]), ({"total": total}, [4])]:
        report = published(counts, data, knowledge=knowledge, stages=["propagate"])
        assert report.details["exposed_rows"] == exposed


@pytest.mark.parametrize(
    "knowledge, named, spared",
    [
        (
            {"correlation": [CORRELATION], "distribution": [{"shares": {"yes": 0.9}}]},
            ["correlation 1", "distribution 1"],
            "known",
        ),
        ({"correlation": [CORRELATION, {**CORRELATION, "times": 2}]}, ["correlation 2"], "known"),
        ({"distribution": [{"shares": {"yes": 0.7, "no": 0.7}}]}, ["distribution 1"], "known"),
        ({"rule": [{"never": TABLE.ill[9]}]}, ["rule 1", "known 1"], "release"),
        ({"total": [{"value": "yes", "count": 3}]}, ["release", "total 1"], "known 1"),
    ],
)
def test_a_contradiction_is_named(knowledge, named, spared):
    with pytest.raises(InputError, match="contradicts") as caught:
        published(knowledge={**knowledge, "known": known_rows([9])})
    assert all(name in str(caught.value) for name in named)
    assert f"{spared} " not in str(caught.value)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"noise_scale": None}, "what noise"),
        ({"counts": COUNTS.assign(count=COUNTS["count"] + 9)}, "row 0 of the counts"),
        ({"counts": COUNTS.assign(town=1)}, "'town'"),
        ({"runs": 10}, "cannot be asked again"),
        ({"secret": "ward"}, "at most 50"),
        ({"stages": ["guess"]}, "stages are"),
        ({"knowledge": {"rumour": []}}, "Unknown kind"),
        ({"knowledge": {"known": [{"rows": [400], "value": "no"}]}}, "from 0 to 399"),
        ({"knowledge": {"rule": [{"where": {"town": 1}, "never": "no"}]}}, "no public column"),
        ({"knowledge": {"rule": [{"never": "maybe"}]}}, "not one value"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(InputError, match=message):
        published(**options)


def test_counts_of_nobody_are_reported_and_an_empty_knowledge_file_is_refused(tmp_path):
    stray = pd.concat([COUNTS, pd.DataFrame({"ward": [999], "ill": ["yes"], "count": [3]})])
    assert published(stray).warnings == ("Counts that match no row or value were left out.",)
    (tmp_path / "empty.toml").write_text("# To do\n")
    with pytest.raises(InputError, match="states no knowledge"):
        published(knowledge=tmp_path / "empty.toml")


def test_the_command_on_a_service_and_on_a_file(cli):
    data = "--data", "examples/data/patients.csv", "--secret", "hypertension", "--json"
    options = "--epsilon", "1", "--runs", "800", "--seed", "1", "--workers", "1"
    result = cli("reconstruct", "examples/services/counts.py:no_budget", *data, *options)
    assert result.code == 1
    assert result.json["accuracy"] >= 0.99 > 0.8 > result.json["baseline"]
    knowledge = "--knowledge", "examples/services/knowledge.toml", "--noise-scale", "0.5"
    result = cli("reconstruct", "examples/services/published.csv", *data, *knowledge)
    assert (result.code, result.json["verdict"]) == (0, None)
    assert result.json["accuracy"] > result.json["baseline"]
