"""Made-up free text, and the light edits with which generators pass it on."""

import numpy as np
import pandas as pd

_SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
TEMPLATES = (
    "The patient was seen at the {} clinic about {} and given {} for the {}.",
    "Called about {} after {}; advised {} and to return if {} goes on.",
)


def made_up_words(count, rng, syllables=3):
    return ["".join(parts) for parts in rng.choice(_SYLLABLES, (count, syllables))]


VOCABULARY = made_up_words(400, np.random.default_rng(0))


def sentences(rows, rng):
    """Twelve words of a public vocabulary, the common ones far more often."""
    odds = 1 / np.arange(1, len(VOCABULARY) + 1)
    drawn = rng.choice(VOCABULARY, (rows, 12), p=odds / odds.sum())
    return [" ".join(words).capitalize() + "." for words in drawn]


def from_templates(rows, rng):
    """Nothing in these is rare but the whole, and now and then two are equal by chance."""
    slots = rng.choice(VOCABULARY[:25], (rows, 4))
    return [TEMPLATES[rng.integers(2)].format(*words) for words in slots]


def table(rows, seed, write=sentences):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"ward": rng.choice(["A", "B"], rows), "note": write(rows, rng)})


def _swapped(text, rng):
    words = text.split()
    for at in rng.permutation(len(words))[:2]:
        words[at] = "something"
    return " ".join(np.delete(words, rng.integers(len(words))))


EDITS = {
    "prefix": lambda text, rng: f"Synthetic: {text}",
    "case and punctuation": lambda text, rng: text.upper().replace(" ", ", ") + "!",
    "no spaces": lambda text, rng: "x" + text.replace(" ", ""),
    "words swapped and dropped": _swapped,
    "words shuffled": lambda text, rng: " ".join(rng.permutation(text.split())),
    "inside longer text": lambda text, rng: text.join(sentences(2, rng)),
}
