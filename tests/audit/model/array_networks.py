"""Perceptrons in NumPy, and functions whose noise could pass for a perceptron's initial weights."""

import numpy as np
from scipy import special

ACTIVATIONS = {
    "ReLU": (lambda z: np.maximum(z, 0), np.sign),
    "tanh": (np.tanh, lambda h: 1 - h**2),
    "sigmoid": (special.expit, lambda h: h * (1 - h)),
}
HIDDEN = 24


class Perceptron:
    """Keeps its weights in one long vector."""

    def __init__(self, first, last, activation="ReLU"):
        self.activation, self.shapes = activation, (first.shape, last.shape)
        self.theta = np.concatenate([np.zeros(HIDDEN), first.ravel(), last.ravel()])

    def parts(self):
        bias, first, last = np.split(self.theta, np.cumsum([HIDDEN, np.prod(self.shapes[0])]))
        return bias, first.reshape(self.shapes[0]), last.reshape(HIDDEN, -1)

    def predict_proba(self, x):
        bias, first, last = self.parts()
        return chances(ACTIVATIONS[self.activation][0](x @ first + bias) @ last)


def chances(logits):
    return special.softmax(np.c_[0 * logits, logits] if logits.shape[1] == 1 else logits, axis=1)


def clipped_sums(parts, x, y, activation="ReLU"):
    (bias, first, last), (apply, slope) = parts, ACTIVATIONS[activation]
    hidden = apply(x @ first + bias)
    errors = chances(hidden @ last)
    errors = (errors - np.eye(errors.shape[1])[y])[:, -last.shape[1] :]
    back = errors @ last.T * slope(hidden)
    squares = (errors**2).sum(1) * (hidden**2).sum(1) + (back**2).sum(1) * ((x**2).sum(1) + 1)
    kept = 1 / np.maximum(np.sqrt(squares), 1)[:, None]
    return (kept * back).sum(0), x.T @ (kept * back), hidden.T @ (kept * errors)


def descend(parts, x, y, noise, rng, steps=4, activation="ReLU"):
    """Full batches: √steps / noise-GDP. The steps are so small that the start hides them."""
    for _ in range(steps):
        for part, total in zip(parts, clipped_sums(parts, x, y, activation), strict=True):
            part -= 1e-3 * (total + rng.normal(0, noise, part.shape))


def perceptron(x, y, noise, rng, activation="ReLU"):
    first = rng.normal(0, np.sqrt(2 / x.shape[1]), (x.shape[1], HIDDEN))
    last = (np.random.rand(*(HIDDEN, y.max() + 1)[: 1 + (y.max() > 1)]) - 0.5) / 2
    model = Perceptron(first, last, activation)
    descend(model.parts(), x, y, noise, rng, activation=activation)
    return model


def scikit_learn(x, y, noise, rng):
    from sklearn.neural_network import MLPClassifier

    model = MLPClassifier((HIDDEN,), solver="sgd", learning_rate_init=1e-12)
    model.partial_fit(np.zeros_like(x[:1]), [0], classes=np.unique(y))
    descend((model.intercepts_[0], *model.coefs_), x, y, noise, rng)
    return model


def _pretrained(x, y):
    shapes = (x.shape[1], HIDDEN), (HIDDEN, y.max() + 1)
    return Perceptron(*(np.sin(np.arange(a * b) ** 2).reshape(a, b) / 5 for a, b in shapes))


def fine_tuned(x, y, rng, steps):
    """Its only draws are noise."""
    model = _pretrained(x, y)
    descend(model.parts(), x, y, np.sqrt(steps), rng, steps)
    return model


def noise_at_the_end(x, y, rng):
    """Only its first layer starts at random, and the noise comes last layer first."""
    model = _pretrained(x, y)
    parts = model.parts()
    parts[1][:] = rng.normal(0, 0.2, parts[1].shape)
    for part, total in zip(parts[::-1], clipped_sums(parts, x, y)[::-1], strict=True):
        part -= 1e-3 * (total + rng.normal(size=part.shape))
    return model


def after_a_first_step(x, y, rng):
    """Its last layer starts at zero, so that step's noise steers all later steps."""
    model = Perceptron(rng.normal(0, 0.2, (x.shape[1], HIDDEN)), np.zeros((HIDDEN, y.max() + 1)))
    descend(model.parts(), x, y, 4, rng, steps=1)
    descend(model.parts(), x, y, 4, rng, steps=7)
    return model


def from_noisy_sums(x, y, rng):
    """Each hidden unit starts at the noisy sum of one class."""
    sums = (x / np.linalg.norm(x, axis=1, keepdims=True)).T @ np.eye(y.max() + 1)[y]
    first = sums[:, np.arange(HIDDEN) % sums.shape[1]] + rng.normal(0, 5, (x.shape[1], HIDDEN))
    model = Perceptron(1e-3 * first, rng.normal(0, 5e-3, (HIDDEN, y.max() + 1)))
    descend(model.parts(), x, y, 4, rng)
    return model


def perturbed_objective(x, y, rng):
    """A linear model on random features, whose noise is drawn first and changes every gradient."""
    first = rng.normal(size=(x.shape[1], HIDDEN))
    term = rng.normal(0, 10, (HIDDEN, y.max() + 1))
    features, last = np.maximum(x @ first, 0), 0 * term
    features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1)
    for _ in range(20):
        errors = chances(features @ last) - np.eye(y.max() + 1)[y]
        last -= (features.T @ errors + 50 * last - term) / 200
    return Perceptron(first, last)
