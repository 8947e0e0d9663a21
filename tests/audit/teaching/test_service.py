import numpy as np
import pytest
from scipy import stats

from dpaudit import Claim, InputError, audit_averaging
from dpaudit.teaching import Consistency, Defences, Query, ReleaseService

VALUES, ROWS = np.arange(100) % 4, np.arange(40)


def service(query_epsilon=0.1, epsilon=1, **defences):
    return ReleaseService(
        VALUES,
        range(4),
        epsilon=epsilon,
        query_epsilon=query_epsilon,
        defences=Defences(**defences),
        rng=np.random.default_rng(0),
    )


@pytest.mark.parametrize(
    "query, truth, sensitivity",
    [
        (Query("count", ROWS, 2), 10, 1),
        (Query("sum", [*ROWS, *ROWS]), 60, 3),
        (Query("mean", ROWS), 1.5, 3 / 40),
        (Query("histogram", ROWS), 10, 2),
    ],
)
def test_answers_are_the_truth_plus_calibrated_laplace_noise(query, truth, sensitivity):
    answers = np.ravel(service().answer([query] * 2000))
    assert stats.kstest(answers, stats.laplace(truth, sensitivity / 0.1).cdf).pvalue > 0.001


def test_tiers_and_the_reserve_are_spent_apart():
    tiered = service(budget=True, tiers={"sum": 0.3}, reserve=0.2)

    def answered(kind, urgent=False):
        return sum(a is not None for a in tiered.answer([Query(kind, ROWS)] * 12, urgent=urgent))

    assert [answered("sum"), answered("mean"), answered("sum", True)] == [3, 5, 2]
    assert tiered.ledger.balance().remaining["epsilon"] == pytest.approx(0, abs=1e-9)


def test_epsilon_in_proportion_to_sensitivity_gives_equal_noise():
    batch, shared = [Query("count", ROWS, 0), Query("sum", ROWS)], service(by_sensitivity=True)
    errors = np.abs([shared.answer(batch) for _ in range(1500)] - np.array([10, 60]))
    assert errors.mean(axis=0) == pytest.approx([20, 20], rel=0.08)


def test_consistency_rules_read_noisy_answers_and_are_paid_for():
    barred = service(consistency=Consistency(impossible=[(ROWS, 3)]))
    answers = np.array([barred.histogram(ROWS) for _ in range(50)])
    assert answers.min() == answers[:, 3].max() == 0
    steady = service(consistency=Consistency(largest_change=5))
    given = [a for a in steady.answer([Query("sum", ROWS)] * 200) if a is not None]
    assert 1 < len(given) < 100 and np.abs(np.diff(given)).max() <= 5
    seen = []
    strict = service(budget=True, consistency=Consistency(rules=[lambda _, a: seen.append(a[0])]))
    assert strict.answer([Query("sum", ROWS)] * 12) == [None] * 12
    assert len(seen) == 10 and 60 not in seen


@pytest.mark.parametrize("mode", ["flag", "refuse"])
def test_the_trail_flags_what_resembles_an_earlier_query(mode):
    watched = service(trail=mode)
    answers = [watched.sum(rows) for rows in (ROWS, ROWS[::-1], ROWS[1:], ROWS[3:], ROWS + 30)]
    flags = [(flag.query, flag.earlier, flag.reason) for flag in watched.trail.flags]
    assert flags == [(1, 0, "repeat"), (2, 0, "differencing"), (3, 0, "near-duplicate")]
    assert answers.count(None) == (3 if mode == "refuse" else 0)


def test_negative_correlation_keeps_each_answer_and_helps_averaging():
    noise = np.array(service(noise_correlation=-0.8).answer([Query("sum", ROWS)] * 10_000)) - 60
    assert np.abs(noise).mean() == pytest.approx(30, rel=0.06)
    assert noise.reshape(-1, 50).mean(axis=1).std() < 0.5 * noise.std() / np.sqrt(50)


def test_input_noise_is_unbiased_and_averaging_cannot_remove_it():
    rng, defences = np.random.default_rng(0), Defences(input_noise=True)
    means = [
        np.mean(
            ReleaseService([1], query_epsilon=50, defences=defences, rng=rng).answer(
                [Query("sum", [0])] * 3
            )
        )
        for _ in range(1500)
    ]
    assert np.mean(means) == pytest.approx(1, abs=0.15)
    assert np.mean(np.array(means) > 0.5) == pytest.approx(1 / (1 + np.exp(-0.5)), abs=0.04)


@pytest.mark.parametrize(
    "defences, verdict", [({"budget": True}, "not_refuted"), ({"trail": "refuse"}, "violated")]
)
def test_the_audit_of_the_service(defences, verdict):
    def open_service(values, rng):
        return ReleaseService(values, query_epsilon=1, defences=Defences(**defences), rng=rng).sum

    report = audit_averaging(
        open_service, VALUES % 2, Claim(epsilon=1), runs=800, time_limit=1e6, seed=0, workers=1
    )
    assert report.verdict == verdict


@pytest.mark.parametrize(
    "call",
    [
        lambda: service().sum([100]),
        lambda: service().sum([-1]),
        lambda: service().count(ROWS, 7),
        lambda: service(reserve=0.1),
        lambda: service(trail="yes"),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(InputError):
        call()
