"""Asks any kind of model about records, and reads how well it fits each one."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import signals
from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.core.errors import TargetError

BATCH = 2048
_UNBOUNDED = ("decision_function", "predict_log_proba")


class Fit(NamedTuple):
    """How a model treats each record."""

    margin: NDArray[np.floating]
    """Higher where the true label is fitted better. NaN where the model gave no number."""
    confidence: NDArray[np.floating]
    """The margin of the predicted class, which needs no label. 0 in regression."""
    utility: NDArray[np.floating]
    """1 for a right class and 0 for a wrong one, or the squared error."""


@dataclass(frozen=True, eq=False)
class LearningTask:
    """What the model predicts: one of `classes`, or else a number of about `scale`."""

    classes: NDArray[Any] | None
    names: tuple[str, ...] | None = None
    scale: float = 1.0

    @classmethod
    def of(cls, model: Any, x: Any, y: NDArray[Any], names: tuple[str, ...] | None) -> Self:
        """Tell classification from regression by what the model returns."""
        classes = np.unique(y)
        if names or hasattr(model, "predict_proba") or _known_classes(model) is not None:
            return cls(classes, names)
        if len(classes) <= 2 or outputs_of(model, x[:2], sharp=False).shape[1] > 1:
            return cls(classes)
        return cls(None, scale=float(np.std(y)) or 1.0)

    @property
    def measure(self) -> str:
        """What the mean of `Fit.utility` is reported as."""
        return "rmse" if self.classes is None else "accuracy"

    def predict(self, model: Any, x: Any, seen: NDArray[Any], *, sharp: bool = False) -> Floats:
        """Log-weights with a column per class and one for all others, or predicted numbers.

        Args:
            seen: The labels that the model was trained on.
            sharp: Prefer outputs that do not round to 0 or 1, though they be no probabilities.
        """
        if self.classes is None:
            return outputs_of(model, x, sharp=False)
        if _gives_labels_only(model):
            answers = np.asarray(model.predict(x)).ravel()
            if answers.dtype.kind != "f" or len(self.classes) > 2:
                places = self._places(answers)
                return np.where(places[:, None] == np.arange(len(self.classes) + 1), 0, -np.inf)
        outputs = outputs_of(model, x, sharp=sharp)
        shares = _method(model, sharp) not in _UNBOUNDED and signals.are_probabilities(outputs)
        weights = signals.log_weights(outputs, probabilities=shares)
        if outputs.shape[1] == 1 and len(self._columns(model, 2, seen)) == 1:
            weights = np.zeros_like(outputs) * outputs
        return self.by_class(weights, self._places(self._columns(model, weights.shape[1], seen)))

    def by_class(self, weights: Floats, places: NDArray[np.intp]) -> Floats:
        """Move each column of `weights` to its place; the last one takes all unknown classes."""
        assert self.classes is not None
        if len(places) != weights.shape[1]:
            raise TargetError(
                f"The model knows {len(places)} classes, but returned {weights.shape[1]} columns. "
                "Return one per class."
            )
        ordered = np.full((len(weights), len(self.classes) + 1), -np.inf)
        known = places < len(self.classes)
        ordered[:, places[known]] = weights[:, known]
        with np.errstate(invalid="ignore"):
            ordered[:, -1] = np.logaddexp.reduce(weights[:, ~known], axis=1, initial=-np.inf)
        return ordered

    def fit(self, predictions: Floats, y: NDArray[Any]) -> Fit:
        """Compare what `predict` returned with the labels."""
        if self.classes is None:
            residuals = predictions[:, 0] - y
            residuals[np.isinf(residuals)] = np.nan
            margin = signals.residual_margin(residuals, self.scale)
            return Fit(margin, np.zeros(len(y)), residuals**2)
        truth, top = np.searchsorted(self.classes, y), predictions.argmax(axis=1)
        margin, confidence = (signals.class_margin(predictions, each) for each in (truth, top))
        return Fit(margin, confidence, (truth == top).astype(np.float64))

    def _columns(self, model: Any, width: int, seen: NDArray[Any]) -> NDArray[Any]:
        """The label that each column of the model's output stands for."""
        assert self.classes is not None
        if (known := _known_classes(model)) is not None:
            return known
        if width == len(self.classes):
            return self.classes
        seen = np.unique(seen)
        if seen.dtype.kind in "iu" and seen[0] >= 0 and seen[-1] < width:
            return np.arange(width)
        if width == len(seen):
            return seen
        raise TargetError(
            f"The model returned {width} columns for {len(self.classes):,} classes. Return one "
            "column per class in sorted order, or for regression a single number per row."
        )

    def _places(self, labels: NDArray[Any]) -> NDArray[np.intp]:
        """Each label's place among the classes, or one beyond them."""
        assert self.classes is not None
        place: dict[Any, int] = {label: n for n, label in enumerate(self.classes.tolist())}
        spelt = self.names or ()
        place |= {str(spelt[label] if spelt else label): n for label, n in place.items()}
        return np.array([place.get(label, len(self.classes)) for label in labels.tolist()])


def no_better_than_guessing(
    task: LearningTask, y: NDArray[Any], utility: NDArray[Any]
) -> Iterator[str]:
    """A model that is asked in the wrong way seems to leak nothing."""
    if task.classes is None:
        useless = utility.mean() >= y.var()
    else:
        commonest = np.unique(y, return_counts=True)[1].max() / len(y)
        useless = utility.mean() <= commonest < 1
    if useless:
        yield (
            "On its own training rows, the model does no better than a constant answer. If it "
            "expects inputs that were scaled or encoded first, make that part of the model: "
            "otherwise these figures understate the risk."
        )


def refuse_nan(margins: NDArray[np.floating], positions: NDArray[np.intp]) -> None:
    """Leaving out records with no loss could hide a leak, so they end the audit."""
    if (missing := np.flatnonzero(np.isnan(margins))).size:
        raise TargetError(
            f"The model's loss is NaN for {missing.size:,} of {len(margins):,} records, first in "
            f"row {positions[missing[0]]:,}, counting from 0. Training may have diverged, or the "
            "features may hold NaN. Scale the features, fill the gaps or lower the learning rate."
        )


def network_in(model: Any) -> Any:
    """The torch module that the model is or holds, if any, without Opacus's wrapper."""
    torch = sys.modules.get("torch")
    for part in (model, *getattr(model, "__dict__", {}).values()):
        if torch and isinstance(part, torch.nn.Module):
            return getattr(part, "_module", part)
    return None


def _known_classes(model: Any) -> NDArray[Any] | None:
    known = getattr(model, "classes_", None)
    return None if known is None else np.asarray(known)


def _gives_labels_only(model: Any) -> bool:
    softer = ("predict_proba", "decision_function", "forward")
    return hasattr(model, "predict") and not any(hasattr(model, name) for name in softer)


def _method(model: Any, sharp: bool) -> str | None:
    """The best of the model's ways to answer."""
    methods = ["predict_proba", "decision_function", "predict", "__call__"]
    if sharp and getattr(model, "decision_function_shape", None) != "ovo":
        methods = [*_UNBOUNDED, *methods]
    return next((name for name in methods if hasattr(model, name)), None)


def outputs_of(model: Any, x: Any, *, sharp: bool) -> Floats:
    """A row of numbers per record."""
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        answer = _ask_module(model, x)
    elif method := _method(model, sharp):
        with np.errstate(divide="ignore"):
            answer = getattr(model, method)(x.copy())
    else:
        raise TargetError(
            f"The model is a {type(model).__name__}. A training function must return a torch "
            "module, or anything with predict_proba or predict."
        )
    values = np.asarray(answer.detach().cpu() if hasattr(answer, "detach") else answer, np.float64)
    if values.ndim not in (1, 2) or len(values) != len(x):
        raise TargetError(
            f"For {len(x):,} records the model returned shape {values.shape}. "
            "Return one row per record."
        )
    return values.reshape(len(x), -1)


def _ask_module(module: Any, x: Any) -> Any:
    """The module's outputs without dropout or gradients. It is left in the mode that it was in."""
    import torch

    like = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
    inputs = torch.tensor(np.ascontiguousarray(x), device=like.device)
    looks_up = any(
        isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag) for m in module.modules()
    )
    if inputs.is_floating_point() or not looks_up:
        inputs = inputs.to(like.dtype)
    modes = {layer: layer.training for layer in module.modules()}
    try:
        for layer in modes:  # An exported program refuses `eval()`.
            layer.training = False
        with torch.no_grad():
            parts = [_logits(module(batch)) for batch in torch.split(inputs, BATCH)]
        # A `squeeze()` in the module drops the first axis of a batch of one.
        shape = parts[0].shape[1:]
        return torch.cat([parts[0], *(part.reshape(-1, *shape) for part in parts[1:])]).double()
    finally:
        for layer, training in modes.items():
            layer.training = training


def _logits(answer: Any) -> Any:
    if isinstance(answer, dict):
        return answer["logits"] if "logits" in answer else next(iter(answer.values()))
    return answer[0] if isinstance(answer, tuple | list) else answer
