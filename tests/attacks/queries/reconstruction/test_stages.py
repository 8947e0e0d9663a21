import itertools

import numpy as np
import pytest
from scipy import linalg, stats
from scipy.optimize import linprog

from dpaudit.attacks.queries.reconstruction.designs import Hadamard
from dpaudit.attacks.queries.reconstruction.system import membership
from dpaudit.reconstruction import (
    ImpossibleAnswerError,
    Release,
    accuracy,
    decode,
    propagate,
    reconstruct,
    refine,
)


def random_sums(rows, answers, scale, values=2, seed=0):
    rng = np.random.default_rng(seed)
    truth, members = rng.integers(values, size=rows), rng.random((answers, rows)) < 0.5
    noisy = members @ truth + scale * rng.laplace(size=answers)
    release = Release.of_sums(members, range(values), noisy, scale * np.sqrt(2))
    return release, truth, np.full((rows, values), 1 / values)


def sums(groups, answers, rows, deviation=0.0):
    members = membership([np.array(group) for group in groups], rows)
    return Release.of_sums(members, [0, 1], answers, deviation)


def test_propagation_uses_totals_to_empty_other_cells():
    allowed = propagate(sums([range(8), range(5)], [2, 2], 8), np.ones((8, 2), dtype=bool))
    assert allowed[:5].all()
    assert allowed[5:].tolist() == [[True, False]] * 3


def test_propagation_uses_tails_and_whole_numbers():
    everything = np.ones((3, 2), dtype=bool)
    assert not propagate(sums([range(3)], [2.9], 3, 0.02), everything)[:, 0].any()
    assert propagate(sums([range(3)], [2.9], 3, 1.0), everything).all()


def test_propagation_finds_the_value_whose_count_was_left_out():
    counted = np.eye(3, dtype=bool)[:2]
    release = Release.of_counts(membership([np.arange(4)] * 2, 4), counted, [0, 0], 0.0)
    assert propagate(release, np.ones((4, 3), dtype=bool)).tolist() == [[False, False, True]] * 4


@pytest.mark.parametrize("answers", [[2, 3], [9, 1], [-1, 0]])
def test_propagation_refuses_answers_that_no_table_gives(answers):
    with pytest.raises(ImpossibleAnswerError):
        propagate(sums([range(8), range(5)], answers, 8), np.ones((8, 2), dtype=bool))


@pytest.mark.parametrize("seed", range(10))
def test_propagation_keeps_the_truth(seed):
    release, truth, prior = random_sums(5, 12, 0.03, values=3, seed=seed)
    assert propagate(release, prior > 0)[np.arange(5), truth].all()


def test_decoding_reaches_the_optimum_of_the_textbook_program():
    release, _, prior = random_sums(30, 80, 2)
    matrix, slack = release.matrix.toarray(), np.eye(80)
    primal = linprog(
        np.r_[np.zeros(30), np.ones(160)],
        A_eq=np.hstack([matrix, slack, -slack]),
        b_eq=release.answers,
        bounds=[(0, 1)] * 30 + [(0, None)] * 160,
    )
    error = np.abs(release.answers - matrix @ decode(release, prior)[:, 1]).sum()
    assert error == pytest.approx(primal.fun, rel=1e-3)


@pytest.mark.parametrize("values", [2, 4])
def test_decoding_recovers_what_propagation_cannot(values):
    release, truth, prior = random_sums(100, 400, 1, values)
    assert accuracy(reconstruct(release, prior, ["propagate"]), truth).mean() == 1 / values
    assert accuracy(decode(release, prior), truth).mean() >= 0.98


def test_refinement_recovers_more_than_decoding_from_few_answers():
    gains = []
    for seed in range(24):
        release, truth, prior = random_sums(120, 40, 0.2, seed=seed)
        decoded = accuracy(decode(release, prior), truth).mean()
        gains.append(accuracy(reconstruct(release, prior), truth).mean() - decoded)
    assert np.mean(gains) > 3 * stats.sem(gains)


@pytest.mark.parametrize("gaussian", [False, True])
def test_the_posterior_is_close_to_that_by_enumeration(gaussian):
    rng = np.random.default_rng(3)
    members, chance = rng.random((14, 10)) < 0.4, rng.uniform(0.2, 0.8, 10)
    members[:2] = np.eye(10)[:2]
    answers = members @ (rng.random(10) < chance) + rng.laplace(size=14)
    tables = np.array(list(itertools.product([0, 1], repeat=10)))
    errors = np.abs(answers - tables @ members.T) / np.sqrt(2)
    fit = np.exp(-(errors**2 / 2 if gaussian else np.sqrt(2) * errors).sum(axis=1))
    weights = fit * np.where(tables, chance, 1 - chance).prod(axis=1)
    release = Release.of_sums(members, [0, 1], answers, np.sqrt(2), gaussian=gaussian)
    posterior = refine(release, np.column_stack([1 - chance, chance]))
    assert posterior[:, 1] == pytest.approx(weights @ tables / weights.sum(), abs=0.06)


def test_the_posterior_is_as_sure_as_it_is_right():
    release, truth, prior = random_sums(400, 600, 6)
    posterior = refine(release, prior)
    right = accuracy(posterior, truth).mean()
    assert 0.65 < right < 0.95
    sure = posterior.max(axis=1)
    assert right == pytest.approx(sure.mean(), abs=3 * np.sqrt(np.mean(sure * (1 - sure)) / 400))


def test_blocks_that_share_nothing_give_what_each_gives_alone():
    parts = [random_sums(60, 90, 1.5, seed=seed) for seed in range(3)]
    members = linalg.block_diag(*(release.matrix.toarray() for release, _, _ in parts))
    answers = np.concatenate([release.answers for release, _, _ in parts])
    order = np.random.default_rng(0).permutation(180)
    whole = Release.of_sums(members[::-1, order], [0, 1], answers[::-1], 1.5 * np.sqrt(2))
    for stage, tolerance in ((decode, 1e-6), (refine, 0.02)):
        alone = np.concatenate([stage(release, prior) for release, _, prior in parts])
        assert stage(whole, np.ones((180, 2))) == pytest.approx(alone[order], abs=tolerance)


def test_one_exact_count_gives_its_share_from_any_prior():
    rows, ones = 40, 25
    for chance in np.linspace(0.25, 0.45, 101):
        prior = np.tile([1 - chance, chance], (rows, 1))
        posterior = reconstruct(sums([range(rows)], [ones], rows), prior)
        assert posterior[:, 1].mean() == pytest.approx(ones / rows, abs=0.02)


def test_a_refusal_says_nothing():
    members, counted, prior = [[1, 0], [0, 1]], [[False, True, False]] * 2, np.ones((2, 3))
    for release in (
        Release.of_sums(members, [4, 5, 6], [5, np.nan], 0),
        Release.of_counts(members, counted, [1, np.nan], 0),
    ):
        assert reconstruct(release, prior) == pytest.approx(np.array([[0, 1, 0], [1 / 3] * 3]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Release.of_sums([[0, 2]], [0, 1], [1], 1), "only 0 and 1"),
        (lambda: Release.of_sums([[0, 1]], [0, 1], [1, 1], 1), "describes 1 answers"),
        (lambda: Release.of_sums([[0, 1]], [1, 1], [1], 1), "at least two"),
        (lambda: Release.of_sums([[0, 1]], [0, 1], [1], -1), "noise_sd"),
        (lambda: Release.of_counts([[0, 1]], [0, 1], [1], 1), "counted needs"),
        (lambda: refine(sums([[0]], [1], 2), [0.5, 0.5]), "2 rows by 2 values"),
        (lambda: decode(sums([[0]], [1], 2), [[0, 0], [1, 1]]), "one above 0"),
        (lambda: reconstruct(sums([[0]], [1], 1), [[1, 1]], ["guess"]), "no stage 'guess'"),
        (lambda: accuracy([[0.2, 0.8]], [-1]), "one column for each row"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize("rows, order, padding", [(50, 16, 20), (300, 256, 0), (5, 8, 4)])
def test_reduced_designs_give_each_row_exactly_without_noise(rows, order, padding):
    values = np.random.default_rng(0).integers(5, size=rows)
    design = Hadamard(rows, 2, 10**6, order, padding, seed=1)
    assert all(len(set(query.tolist())) == len(query) >= padding for query in design)
    answers = np.array([values[query].sum() for query in design], dtype=float)
    assert design.sums(answers) == pytest.approx(values)
