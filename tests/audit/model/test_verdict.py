import itertools
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier

from dpaudit import Claim, InputError, TargetError, audit_model
from dpaudit.audit.model.games.initial_weights import InitialWeights
from dpaudit.audit.runtime.clock import current_clock
from tests.audit.model import zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA, WIDE = zoo.blobs(), zoo.blobs(rows=200, features=80)
NARROW = DATA[0][:, :3], DATA[1]


def audit(train, claim, data=DATA, **settings):
    """By canaries alone."""
    usual = {"shadows": 4, "seed": 0, "workers": 1, "black_box": True}
    return audit_model(train, data, claim, **(usual | settings))


@pytest.mark.parametrize("neighbours", ["add-remove", "replace"])
def test_a_tree_is_violated(neighbours):
    report = audit(zoo.tree, Claim(1, neighbours=neighbours), confidence=0.999)
    assert report.verdict == "violated" and report.epsilon_lower > 2
    assert report.details["canaries"][0]["auc"] > 0.8


@pytest.mark.parametrize("train", [zoo.ignores_its_data, zoo.constant])
def test_a_model_that_ignores_its_data_is_not_refuted(train):
    reports = [audit(train, Claim(0.05), seed=seed, runs=48) for seed in range(3)]
    assert {report.verdict for report in reports} == {"not_refuted"}
    assert [report.auc for report in reports] == pytest.approx([0.5] * 3, abs=0.05)


@pytest.mark.parametrize(("neighbours", "mu"), [("add-remove", 1.0), ("replace", 2.0)])
def test_the_gaussian_mechanism_passes_its_own_curve_and_fails_a_stricter_one(neighbours, mu):
    train = partial(zoo.class_sums, mu=1.0)
    for seed in range(3):
        report = audit(train, Claim(gdp=mu, neighbours=neighbours), WIDE, seed=seed, runs=64)
        assert report.verdict == "not_refuted"
    assert audit(train, Claim(gdp=mu / 5, neighbours=neighbours), WIDE).verdict == "violated"


def test_a_model_with_room_for_few_canaries_gets_the_runs_that_a_small_fault_needs():
    claim, data = Claim(dpsgd=(2, 0.25, 20), delta=1e-5), zoo.blobs(features=12, classes=2)
    low, correct = (
        audit(partial(zoo.logistic_sgd, noise_multiplier=noise), claim, data, confidence=0.999)
        for noise in (1.5, 2)
    )
    assert (low.verdict, correct.verdict) == ("violated", "not_refuted")
    assert correct.runs < 384 < low.runs


def test_opacus_passes_with_noise_and_fails_without():
    claim = Claim(dpsgd=(3.0, 0.5, 4), delta=1e-5)
    correct = audit(zoo.opacus, claim, WIDE, arguments={"noise_multiplier": 3.0}, runs=32)
    broken = audit(zoo.opacus, Claim(1, 1e-5), WIDE, arguments={"noise_multiplier": 0.0})
    assert (correct.verdict, broken.verdict) == ("not_refuted", "violated")


def test_lightly_trained_opacus_without_noise_falls_from_known_initial_weights():
    arguments = {"noise_multiplier": 0.0, "learning_rate": 0.05}
    report = audit(zoo.opacus, Claim(1, 1e-5), WIDE, arguments=arguments)
    (finding,) = report.findings
    assert (finding.cause, finding.basis) == ("noise", "premise")
    assert finding.witness["fixed_initial_weights"] and report.epsilon_lower is None


@pytest.mark.parametrize(
    ("seed", "arguments"),
    [
        (0, {"epochs": 1}),
        (1, {"between": [torch.nn.Tanh()], "adam": True}),
        (2, {"between": [torch.nn.ReLU(), torch.nn.Dropout(0.5)]}),
    ],
    ids=["seldom sampled", "bounded, with Adam", "dropout"],
)
def test_noiseless_opacus_on_few_features_is_violated(seed, arguments):
    arguments = {"noise_multiplier": 0.0, "learning_rate": 0.01, **arguments}
    report = audit(zoo.opacus, Claim(1, 1e-5), NARROW, arguments=arguments, seed=seed)
    assert [finding.cause for finding in report.findings] == ["noise"]


def test_a_canary_that_few_runs_sample_gets_more_runs_unless_runs_are_capped():
    train = partial(zoo.light_sgd, steps=1, sample_rate=0.3)
    report = audit(train, Claim(1, 1e-5), NARROW)
    assert report.verdict == "violated" and 4 + 96 < report.runs <= 4 + 1250
    assert audit(train, Claim(1, 1e-5), NARROW, runs=96).runs <= 4 + 96


def test_a_network_that_shows_only_the_public_size_is_not_refuted_from_known_weights():
    def train(x, y):
        layer = torch.nn.Linear(x.shape[1], 3)
        layer.weight.data *= 1 + 0.01 * (len(y) == len(NARROW[1]))
        return layer

    for seed in range(3):
        report = audit(train, Claim(1, 1e-5), NARROW, seed=seed)
        assert not any(finding.witness["fixed_initial_weights"] for finding in report.findings)


def test_dropout_is_kept_where_it_could_be_sampling():
    hidden, dropout = torch.ones(50, 4, requires_grad=True), torch.nn.Dropout(0.5)
    with InitialWeights(0).fixed():
        assert torch.equal(dropout(hidden), 2 * hidden)
        assert all((dropout(one) == 0).any() for one in (hidden.detach(), hidden[:, :1]))
    assert (dropout(hidden) == 0).any()


@pytest.mark.parametrize(
    ("data", "outputs", "neighbours"),
    [
        (WIDE, 3, "replace"),
        ((DATA[0][:, :2], DATA[1]), 3, "add-remove"),
        ((DATA[0][:, :4], DATA[0][:, 4]), 1, "add-remove"),
    ],
    ids=["wide", "narrow", "regression"],
)
def test_random_initial_weights_do_not_pass_for_noise(data, outputs, neighbours):
    report = audit(partial(zoo.light_sgd, outputs=outputs), Claim(1, 1e-5, neighbours), data)
    assert [finding.cause for finding in report.findings] == ["noise"]


@pytest.mark.parametrize("seed", range(3))
def test_dpsgd_meets_its_own_curve_from_known_initial_weights(seed):
    train = partial(zoo.light_sgd, noise_multiplier=1.0)
    report = audit(train, Claim(dpsgd=(1.0, 0.5, 6), delta=1e-5), WIDE, seed=seed)
    fixed, *_, free = report.details["canaries"]
    assert fixed["fixed_initial_weights"] and fixed["auc"] > 0.7
    assert report.verdict == "not_refuted" and report.epsilon_lower == free["epsilon_lower"]


def test_a_large_claim_for_a_noiseless_network_is_not_cleared():
    assert audit(zoo.light_sgd, Claim(4, 1e-5), WIDE).verdict == "violated"
    report = audit(zoo.light_sgd, Claim(8, 1e-5), WIDE)
    assert report.exit_code == 3 and "known initial weights" in report.details["inconclusive"][0]


def test_only_initialisers_without_a_scale_are_fixed():
    def draw():
        with InitialWeights(0).fixed():
            first, second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
            by_shape = torch.nn.init.xavier_normal_(torch.empty(3, 3))
            noise = torch.nn.init.normal_(torch.nn.Linear(3, 3).weight), torch.randn(3)
        return first.weight, second.weight, by_shape, *noise, torch.nn.Linear(3, 3).weight

    torch.manual_seed(0)
    one, other = draw(), draw()
    assert list(map(torch.equal, one, other)) == [True] * 3 + [False] * 3
    assert not torch.equal(one[0], one[1])


@pytest.mark.parametrize(
    ("voters", "neighbours"), [(1, "add-remove"), (1, "replace"), (5, "replace")]
)
def test_private_labels_do_not_pass_for_private_records(voters, neighbours):
    train = partial(zoo.private_labels, model=partial(KNeighborsClassifier, voters))
    report = audit(train, Claim(1, neighbours=neighbours), zoo.blobs(rows=600))
    assert [finding.witness["kind"] for finding in report.findings] == ["nearby"]


def test_diffprivlib_passes_with_public_bounds():
    models = pytest.importorskip("diffprivlib.models")

    def train(x, y):
        return models.GaussianNB(epsilon=1, bounds=(-4, 5), random_state=0).fit(x, y)

    assert audit(train, Claim(1), runs=48).verdict == "not_refuted"


@pytest.mark.parametrize("regression", [False, True])
def test_a_linear_model_without_noise_is_violated_though_it_memorises_little(regression):
    x, y = DATA
    data = (x[:, :2], x[:, 2] if regression else y)
    report = audit(
        lambda x, y: (Ridge if regression else LogisticRegression)().fit(x, y), Claim(1), data
    )
    assert report.verdict == "violated" and report.findings[0].cause == "noise"


@pytest.mark.parametrize("neighbours", ["add-remove", "replace"])
def test_an_exact_count_of_one_label_is_violated(neighbours):
    report = audit(zoo.Prior, Claim(1, neighbours=neighbours), zoo.blobs(rows=40, classes=2))
    assert [finding.cause for finding in report.findings] == ["noise"]


def test_missing_clipping_is_found_unless_the_bounds_excuse_it():
    train, data = partial(zoo.class_sums, mu=0.1, clip=False), (np.tanh(DATA[0]) / 3, DATA[1])
    (finding,) = audit(train, Claim(1, 1e-5), data).findings
    assert finding.cause == "sensitivity" and "--bounds" in finding.remedy
    assert audit(train, Claim(1, 1e-5), data, bounds=(-0.4, 0.4)).verdict == "not_refuted"


@pytest.mark.parametrize(("noise", "cause"), [(0.01, "sensitivity"), (0.0, "noise")])
def test_noise_is_seen_in_a_model_that_gives_only_labels(noise, cause):
    class Cut:
        def __init__(self, x, y):
            self.cut = x[:, 0].mean() + np.random.laplace(scale=noise)

        def predict(self, x):
            return (x[:, 0] > self.cut).astype(int)

    # No value lies near the mean, so the noise changes the label of no row.
    y = np.arange(100) % 2
    report = audit(Cut, Claim(0.5), (y[:, None] * 1.0, y), design="independent")
    assert [finding.cause for finding in report.findings] == [cause]


def test_the_search_goes_on_with_a_canary_that_shows_in_only_some_runs():
    def train(x, y):
        """Noise scaled to the data, which one extreme record widens, but not in every run."""
        scale = np.abs(x).max() ** 0.5 * np.random.lognormal() / 1000
        return zoo.Linear(np.random.normal(0, scale, (6, 3)))

    (finding,) = audit(train, Claim(1)).findings
    assert finding.cause == "sensitivity" and finding.witness["canaries_per_run"] == 1


def test_nan_on_extreme_values_is_no_violation():
    def train(x, y):
        model = zoo.class_sums(x, y, 0.2)
        return zoo.Linear(model.weights * np.nan) if np.abs(x).max() > 20 else model

    report = audit(train, Claim(1, 1e-5))
    assert report.verdict == "not_refuted"
    assert any("ended in a NaN output" in line for line in report.untested)


def test_a_fixed_seed_is_a_violation_unless_it_is_secret():
    for settings in ({}, {"keep_seeds": True}):
        report = audit(zoo.seeded_class_sums, Claim(gdp=0.5), **settings)
        assert [finding.cause for finding in report.findings] == ["randomness"]
    assert audit(zoo.seeded_class_sums, Claim(gdp=0.5), secret_seed=True).verdict == "not_refuted"


def test_seeded_noise_of_opacus_is_a_violation_though_each_run_starts_afresh():
    train = partial(zoo.opacus, noise_multiplier=1.0, epochs=1, noise_seed=3)
    (finding,) = audit(train, Claim(12, 1e-5), runs=20).findings
    assert finding.cause == "randomness" and "manual_seed" in finding.location.code


@pytest.mark.parametrize(
    ("seeded", "verdict"), [("noise", "inconclusive"), ("start", "not_refuted")]
)
def test_seeded_draws_at_each_step_are_not_cleared(seeded, verdict):
    def train(x, y, rng):
        sources = {"start": rng, "noise": rng, seeded: np.random.default_rng(3)}
        weights = sum(sources["start"].normal(0, 100, (x.shape[1], 3)) for _ in range(2))
        for _ in range(4):
            weights += zoo.class_sums(x, y, mu=0.1, rng=sources["noise"]).weights
        return zoo.Linear(weights)

    assert audit(train, Claim(gdp=0.2), runs=60).verdict == verdict


def test_guesses_beyond_the_claim_that_prove_nothing_yet_are_not_cleared():
    strict = {"confidence": 1 - 1e-9, "runs": 120}
    report = audit(partial(zoo.class_sums, mu=1.0), Claim(gdp=0.8), WIDE, **strict)
    assert report.exit_code == 3 and "--runs" in report.details["inconclusive"][0]


@pytest.mark.parametrize("neighbours", ["add-remove", "replace"])
def test_games_keep_the_size_and_the_classes_of_the_table(neighbours):
    x, y = DATA[0], np.r_[3, DATA[1][1:]]
    tables = []

    def train(x, y):
        tables.append(y)
        return zoo.ignores_its_data(x, y)

    report = audit(train, Claim(1, neighbours=neighbours), (x, y), runs=64)
    games = tables[-68:-4]  # The shadows come last.
    assert report.runs == 4 + 64 and all(set(labels) == {0, 1, 2, 3} for labels in games)
    gaps = [abs(len(labels) - 300) for labels in games]
    assert max(gaps) <= (0 if neighbours == "replace" else 25)


@pytest.mark.parametrize("epsilon", [0.5, 1.5], ids=["at the first look", "at the last"])
def test_a_leak_of_the_size_alone_points_to_replace_neighbours(epsilon):
    def train(x, y):
        return zoo.Linear(np.eye(6, 3) * (1 + len(y) % 2))

    (finding,) = audit(train, Claim(epsilon)).findings
    assert "--neighbours replace" in finding.remedy
    assert audit(train, Claim(epsilon, neighbours="replace")).verdict == "not_refuted"


@pytest.mark.parametrize(
    ("claim", "settings"),
    [(Claim(20), {}), (Claim(1), {"design": "independent", "runs": 6}), (Claim(9), {"runs": 1})],
)
def test_too_few_trials_are_inconclusive(claim, settings):
    assert audit(zoo.tree, claim, **settings).verdict == "inconclusive"


def test_a_noiseless_model_is_not_cleared_of_a_large_claim():
    report = audit(lambda x, y: Ridge().fit(x, y), Claim(9), (DATA[0][:, :2], DATA[0][:, 2]))
    assert report.verdict == "inconclusive" and "--runs" in report.details["inconclusive"][0]


@pytest.mark.parametrize(
    ("claim", "settings"),
    [(Claim(2), {"design": "independent"}), (Claim(7), {}), (Claim(1), {"confidence": 0.999})],
)
def test_the_default_runs_are_enough_to_clear_an_ordinary_claim(claim, settings):
    report = audit(zoo.ignores_its_data, claim, **settings)
    assert report.verdict == "not_refuted" and report.epsilon_ceiling >= claim.epsilon + 0.5


def test_the_runs_that_an_inconclusive_audit_asks_for_are_enough():
    short = audit(zoo.ignores_its_data, Claim(6), runs=20)
    assert short.verdict == "inconclusive"
    assert audit(zoo.ignores_its_data, Claim(6), runs=short.details["runs_needed"]).exit_code == 0


def test_an_error_that_one_record_causes_is_an_output_unless_the_bounds_excuse_it():
    (finding,) = audit(zoo.refusing, Claim(1, 1e-5), confidence=0.999).findings
    assert finding.cause == "domain" and "--bounds" in finding.remedy
    assert audit(zoo.refusing, Claim(1, 1e-5), bounds=(-9, 9)).verdict == "not_refuted"


def test_an_error_from_overflow_is_no_violation():
    def train(x, y):
        np.asarray_chkfinite(np.exp(np.abs(x)))
        return zoo.class_sums(x, y, 0.1)

    assert audit(train, Claim(1, 1e-5)).verdict == "not_refuted"


def test_a_leak_that_only_the_shadows_show_is_not_cleared():
    def train(x, y):
        return zoo.tree(x, y) if len(y) < 200 else zoo.ignores_its_data(x, y)

    report = audit(train, Claim(0.5))
    assert report.exit_code == 3 and "half of the rows" in report.details["inconclusive"][0]


@pytest.mark.parametrize(
    ("design", "key"), [("one-run", "runs"), ("independent", "canaries_per_run")]
)
def test_each_design_can_be_asked_for(design, key):
    report = audit(zoo.tree, Claim(0.3), design=design)
    assert report.verdict == "violated" and report.details["canaries"][0][key] == 1


def test_one_seed_gives_one_report_on_any_number_of_workers():
    one, two = (audit(zoo.seeded_class_sums, Claim(1), runs=16, workers=n) for n in (1, 2))
    assert one.details == two.details and one.notes == two.notes


def test_the_dpsgd_curve_is_not_held_against_replaced_records():
    with pytest.raises(InputError, match="add-remove"):
        audit(zoo.tree, Claim(dpsgd=(1, 0.1, 10), neighbours="replace"))


def test_a_default_audit_stops_at_a_refutation_and_a_cap_goes_into_the_bound():
    quick, whole = (audit(zoo.tree, Claim(1), runs=runs) for runs in (None, 64))
    assert quick.verdict == whole.verdict == "violated"
    assert quick.runs <= 4 + 24 and whole.runs == 4 + 64
    assert whole.epsilon_lower > quick.epsilon_lower


def note(model):
    return model.note


@pytest.mark.parametrize("sign", [1, -1])
def test_a_users_attack_competes_in_both_directions(sign):
    def train(x, y, leaks=True):
        model = zoo.class_sums(x, y, mu=0.1)
        model.note = sign * np.abs(x).max() * leaks + np.random.normal()
        return model

    claim = Claim(1, 1e-5)
    assert audit(train, claim).verdict == "not_refuted"
    (finding,) = audit(train, claim, attacks=[note]).findings
    assert finding.measurement.attack.endswith(f"score of note is {'high' if sign > 0 else 'low'}")
    assert audit(train, claim, attacks=[note], arguments={"leaks": False}).exit_code == 0


@pytest.mark.parametrize(
    ("claim", "attacks", "words"),
    [
        (Claim(1), [note], "score of note failed with AttributeError"),
        (Claim(1), [lambda model: [1, 2]], "gives one number"),
        (Claim(1), note, "list of functions"),
        (None, [note], "Give a claim"),
    ],
)
def test_an_attack_that_cannot_compete_is_refused(claim, attacks, words):
    with pytest.raises(InputError, match=words):
        audit(zoo.constant, claim, attacks=attacks)


def out_of_time_after(calls, train):
    """The deadline passes in this call, whatever the machine's speed."""
    made = itertools.count(1)

    def slow(x, y):
        if next(made) == calls:
            current_clock().deadline = 0
        return train(x, y)

    return slow


def test_at_the_deadline_a_violation_stands_without_the_shadows():
    report = audit(out_of_time_after(25, zoo.tree), Claim(1), runs=500, time_limit=600)
    assert report.verdict == "inconclusive" and report.auc is None
    report = audit(out_of_time_after(150, zoo.tree), Claim(1), runs=500, time_limit=600)
    assert report.verdict == "violated" and report.auc is None and report.runs < 150
    assert "time limit" in report.notes[0] and "real records" in " ".join(report.untested)
    assert "violated" in str(report).lower() and report.to_html()


@pytest.mark.parametrize("calls", [1, 3, 20, 32])
def test_an_audit_that_is_stopped_in_its_search_is_inconclusive(calls):
    report = audit(out_of_time_after(calls, zoo.ignores_its_data), Claim(0.1), time_limit=600)
    assert report.verdict == "inconclusive" and "stopped" in report.details["inconclusive"][0]


def test_the_risk_figures_come_from_the_shadows_that_were_ready():
    report = audit(out_of_time_after(16, zoo.tree), None, shadows=64, time_limit=600)
    assert report.verdict is None and 4 <= report.details["shadows"]["models"] < 16
    assert report.auc > 0.7


def test_shadows_that_fail_lose_no_violation():
    def train(x, y, fit):
        assert len(y) > 200
        return fit(x, y)

    report = audit(partial(train, fit=zoo.tree), Claim(1))
    assert report.verdict == "violated" and "shadow models failed" in report.warnings[0]
    with pytest.raises(TargetError, match="random half"):
        audit(partial(train, fit=zoo.constant), Claim(1))
