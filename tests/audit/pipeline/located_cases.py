"""Pipelines whose finding must name one line, and runs that start from a checkpoint."""

import tempfile
from contextlib import chdir
from functools import partial

from dpaudit import Claim, audit_training, theory
from experiments.zoo import Case
from tests.audit.pipeline.cases import DELTA, PIPELINES, SCRIPTS, USUAL, Pipeline, cases_of, people
from tests.audit.training.cases import AS_WRITTEN, CONFIDENCE, quick_start

SHORT = theory.dpsgd(2, 0.1, 20)
WITH_A_MEAN = theory.compose([SHORT, theory.laplace(2)])
_STATE = "unprotected-state"
_CLAIMS = {"with_numpy.py": USUAL, "with_sklearn.py": USUAL, "with_torch.py": SHORT}
_CLAIMS["two_layers.py"] = SHORT


def _located(command, cause, code, words, **options):
    """With the start of the line, and some words of the message."""
    script = command.split()[0]
    claim, folder = (_CLAIMS[script], SCRIPTS) if script in _CLAIMS else (1.5, AS_WRITTEN)
    return command, (Pipeline(command, claim, cause, options, folder), code, words)


_FILE = "from_a_file.py people.csv"
LOCATED = dict(
    [
        _located("with_numpy.py centred_saved", _STATE, "centre = x.mean(", "exact statistic"),
        _located("with_numpy.py centred_unsaved", _STATE, "centre = x.mean(", "exact statistic"),
        _located("with_numpy.py scaled_by_the_range", _STATE, "features[:, 0] =", "statistic"),
        _located("with_numpy.py class_weights", _STATE, "class_weights =", "exact statistic"),
        _located("with_numpy.py stops_early", _STATE, 'if on("stops_early")', "a choice"),
        _located("with_numpy.py logs_the_loss", _STATE, "json.dump(", "exact figure"),
        _located("with_numpy.py actual_batch_size", _STATE, "weights = weights -", "its size"),
        _located("with_numpy.py categories_from_the_data", "domain", "jobs = ", "vocabulary"),
        _located("with_numpy.py oversampled", "sampling", "rows += ", "separate rows"),
        _located("with_numpy.py two_fits", "composition", 'saved["second"]', "more than once"),
        _located("with_numpy.py capped_at_a_quantile", _STATE, "cap = ", "exact statistic"),
        _located("with_numpy.py one_draw_for_all", "noise", "total = total + noise(", "one draw"),
        _located("two_layers.py per_layer", "clipping", "gradients = ", "on its own"),
        _located("with_sklearn.py scaler", _STATE, "scaler.fit(", "exact statistic"),
        _located("with_sklearn.py vocabulary", "domain", "vocabulary.setdefault(", "vocabulary"),
        _located("with_sklearn.py keeps_the_best", _STATE, "loss = ", "a choice"),
        _located("with_sklearn.py logs_losses", _STATE, "loss = ", "exact figure"),
        _located("with_sklearn.py raw_momentum", _STATE, "self.momentum = 0.9", "later steps"),
        _located("with_sklearn.py clips_by_the_mean", "clipping", "gradients = gradients /", ""),
        _located("with_sklearn.py two_fits", "composition", "for name in", "more than once"),
        _located("with_torch.py batch_norm", _STATE, "inputs = self.norm(", "running statistics"),
        _located("with_torch.py actual_batch_size", _STATE, "model.linear.weight.grad", "its size"),
        _located(f"{_FILE} centred_on_the_data", _STATE, "centre = x.mean(0)", "exact statistic"),
        _located(f"{_FILE} best_checkpoint", _STATE, "weights = min(fit(0.5)", "a choice"),
        _located(f"{_FILE} oversampled", "sampling", "people = pd.concat(", "separate rows"),
        _located(f"{_FILE} four_fits", "composition", "weights = {rate: fit(", "more than once"),
        _located(f"{_FILE} correct", _STATE, "private, optimizer,", "divisor", secret_size=True),
    ]
)
UNRELEASED = Pipeline("with_sklearn.py two_fits", USUAL, None, {"outputs": ["second.npy"]})
PICKED = Pipeline(
    "with_sklearn.py two_fits picks_a_fit", USUAL, "composition", {"outputs": ["picked.npy"]}
)


def _with_a_statistic(arguments, curve):
    """With a claim that counts it, and with one that does not."""
    command = f"with_libraries.py {arguments}"
    return [
        Pipeline(command, theory.compose([SHORT, curve])),
        Pipeline(command, SHORT, "composition", note=", steps alone claimed"),
    ]


LIBRARIES = {
    (library, one.cause): one
    for library in ("diffprivlib", "opendp", "pydp")
    for one in _with_a_statistic(library, theory.laplace(2))
}
SPREADS = _with_a_statistic("diffprivlib spread", theory.approximate_dp(2, 0))


def check_location(command):
    pipeline, code, words = LOCATED[command]
    finding = (report := pipeline.check()).findings[0]
    assert finding.location.code.startswith(code) and words in finding.message, str(report)


def resumed(variant, curve, seed=1, **options):
    """After 20 earlier steps."""
    import torch

    saved = {"model": torch.nn.Linear(3, 2).state_dict(), "history": [(2.0, 0.1, 20)]}
    with tempfile.TemporaryDirectory() as here, chdir(here), quick_start(seed):
        torch.save(saved, "pretrained.pt" if variant == "pretrained" else "checkpoint.pt")
        people(seed).to_csv("people.csv", index=False)
        claim = Claim(curve.epsilon(DELTA), DELTA)
        options = {"data": "people.csv", "confidence": CONFIDENCE, "seed": seed, **options}
        return audit_training(SCRIPTS / "resuming.py", claim, arguments=[variant], **options)


CASES = [
    *cases_of(one for one, _, _ in LOCATED.values() if one not in PIPELINES),
    *cases_of([Pipeline("with_sklearn.py", USUAL), Pipeline("with_torch.py", SHORT)]),
    *cases_of([UNRELEASED, PICKED, *LIBRARIES.values(), *SPREADS]),
    *cases_of([Pipeline("with_libraries.py diffprivlib seeded", WITH_A_MEAN, "randomness")]),
    Case("resuming.py restores, both runs claimed", False, partial(resumed, "restores", USUAL)),
    Case("resuming.py restores, one run claimed", True, partial(resumed, "restores", SHORT)),
    Case(
        "resuming.py pretrained",
        False,
        partial(resumed, "pretrained", SHORT, public=["pretrained.pt"]),
    ),
]
