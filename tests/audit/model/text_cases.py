"""The language models of `make zoo`."""

from functools import partial

from dpaudit import Claim, audit_model
from experiments.zoo import Case
from tests.audit.model import text_zoo as zoo

TEXTS, USUAL, GAUSSIAN = zoo.texts(), Claim(2, 1e-5), Claim(gdp=0.71)


def case(name, broken, train, claim=USUAL, texts=TEXTS, **settings):
    audit = partial(audit_model, train, texts, claim, confidence=0.999, workers=1, **settings)
    return Case(f"language: {name}", broken, lambda seed: audit(seed=seed))


CASES = [
    case("untrained", False, zoo.untrained),
    case("Opacus", False, zoo.private, GAUSSIAN),
    case("secret seed", False, partial(zoo.private, seed=0), GAUSSIAN, secret_seed=True),
    case("no privacy", True, zoo.plain),
    case("cut at three tokens", True, partial(zoo.plain, length=3, epochs=1)),
    case("masked", True, zoo.masked),
    case("a quarter of the noise", True, partial(zoo.private, noise=0.5), GAUSSIAN),
    case("seeded noise", True, partial(zoo.private, seed=0), GAUSSIAN),
    case("vocabulary from the texts", True, partial(zoo.untrained, tokenizer=zoo.of_bytes)),
    case(
        "one text is many examples",
        True,
        partial(zoo.private, examples=zoo.in_pieces),
        GAUSSIAN,
        zoo.texts(16, length=48),
    ),
]
