"""The final model alone, held against what DP-SGD's noise allows of a linear attack."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import special
from sklearn.datasets import load_digits
from torch import nn

from dpaudit import BatchedDpsgd, Claim, audit_model
from experiments.studies.network_dpsgd import train_network
from experiments.studies.softmax_dpsgd import SoftmaxDpsgd
from tests.audit.model import zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, Y = (values[:200] for values in load_digits(return_X_y=True))
DIGITS = X / 16, Y
# Four full batches with a noise multiplier of 2 are exactly 1-GDP.
ONE, BEST_AUC = Claim(gdp=1), special.ndtr(1 / math.sqrt(2))


def audit(train, claim=ONE, data=DIGITS, **settings):
    usual = {"shadows": 4, "seed": 0, "workers": 1, "black_box": True, "confidence": 0.999}
    return audit_model(train, data, claim, **(usual | settings))


def strongest(report):
    return max(report.details["canaries"], key=lambda game: game["auc"])


def test_a_network_meets_its_curve_from_chosen_weights_and_a_quarter_less_noise_does_not():
    train = partial(train_network, sample_rate=1, steps=4)
    correct, broken = (audit(partial(train, noise_multiplier=noise)) for noise in (2, 1.5))
    assert correct.verdict == "not_refuted" and strongest(correct)["auc"] > BEST_AUC - 0.025
    assert any("initial weights that the audit chose" in note for note in correct.notes)
    (finding,) = broken.findings
    assert finding.basis == "premise" and finding.witness["chosen_initial_weights"]
    assert "initial weights that the audit chose" in finding.message


@pytest.mark.parametrize(
    ("settings", "mu"), [({}, 1), ({"bounds": (0, 1)}, 1), ({"neighbours": "replace"}, 2)]
)
def test_a_linear_model_that_only_answers_is_held_to_the_claim_itself(settings, mu):
    claim = Claim(gdp=mu, neighbours=settings.get("neighbours", "add-remove"))
    correct, broken = (
        audit(SoftmaxDpsgd(10, noise, 1, 4, 200).train, claim, bounds=settings.get("bounds"))
        for noise in (2, 1.4)
    )
    assert correct.verdict == "not_refuted" and correct.tightness.share > 0.85
    (finding,) = broken.findings
    assert (finding.basis, finding.witness["kind"]) == ("claim", "orthogonal")


def test_half_the_noise_is_refuted_under_a_plain_epsilon():
    # 0.268-GDP is (1, 1e-5)-DP.
    trains = (SoftmaxDpsgd(10, share / 0.268, 1, 1, 200).train for share in (1, 0.5))
    wide = zoo.blobs(rows=1000, features=100, classes=10)
    reports = [audit(train, Claim(1, 1e-5), wide, runs=200, confidence=0.95) for train in trains]
    assert [report.verdict for report in reports] == ["not_refuted", "violated"]


def convolutional():
    first = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4)
    return nn.Sequential(*first, nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(144, 10))


def saturating():
    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


with torch.random.fork_rng():
    torch.manual_seed(0)
    PRETRAINED = nn.Sequential(nn.Linear(64, 48), nn.ReLU()).requires_grad_(False)


def new_head():
    return nn.Sequential(copy.deepcopy(PRETRAINED), nn.Linear(48, 10))


class Classifier:
    """Its probabilities round to 0 and 1 under large weights, so only its weights tell."""

    def __init__(self, recipe, x, y):
        self.network = recipe(2 * x, y)

    def predict_proba(self, x):
        return self.network(torch.tensor(2 * x).float()).softmax(1).detach().numpy()


@pytest.mark.parametrize("build", [convolutional, saturating, new_head])
def test_other_networks_come_near_the_curve_inside_any_classifier(build):
    torch.manual_seed(0)
    recipe = BatchedDpsgd(build, 0.5, 1, 1, 1, 0.5)
    report = audit(partial(Classifier, recipe), Claim(gdp=2), (X[:100] / 16, Y[:100]))
    game = strongest(report)
    assert report.verdict == "not_refuted" and game["fixed_initial_weights"]
    assert game["auc"] == pytest.approx(special.ndtr(2 / math.sqrt(2)), abs=0.04)


def test_weights_do_not_grow_where_their_size_bounds_the_gradients():
    def train(x, y):
        """It clips no gradient: |w| < 1 at the start, so one record moves the sum by at most 2."""
        layer = nn.Linear(x.shape[1], 1, bias=False).double()
        (weights,), x = layer.weight.detach().numpy(), zoo.clipped(x)
        total = (x @ weights - np.clip(y, -1, 1)) @ x + np.random.normal(0, 2, len(weights))
        weights -= 0.01 * total
        return layer

    x, _ = zoo.blobs(rows=100, features=40)
    report = audit(train, data=(x, x[:, 0]))
    assert report.verdict == "not_refuted"
    (game,) = (game for game in report.details["canaries"] if game["fixed_initial_weights"])
    assert not game["chosen_initial_weights"]


@pytest.mark.parametrize("rows", [100, 101])
def test_tables_keep_to_the_sizes_that_give_the_usual_number_of_batches(rows):
    batches = []

    def train(x, y):
        layer = nn.Linear(64, 10)
        batches.append(len([layer(part) for part in torch.tensor(x).float().split(100)]))
        return layer

    audit(train, data=(X[:rows] / 16, Y[:rows]), runs=40, design="one-run")
    assert np.mean(np.array(batches[-30:-4]) == batches[0]) > 0.9
