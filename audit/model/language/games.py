"""The canaries of a language model, the tables that hold them, and one run on such a table."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import cycle, islice
from typing import ClassVar, NamedTuple

import numpy as np

from dpaudit.attacks.models.language import LanguageModel
from dpaudit.attacks.texts import (
    FEWEST_WORDS,
    MOST_WORDS,
    NEW_WORD_LENGTH,
    Floats,
    Mask,
    Words,
    dealt,
    included,
    new_words,
    repeated,
)
from dpaudit.audit.model.language.training import CANARIES, RUNS, TextTrainer
from dpaudit.audit.runtime.targets import failure

# A canary is as long as the user's texts, so it passes the same filters and is cut into as many
# examples. Its first words survive a short max_length, and only they are read.
_OPENING, _MOST_LENGTH = 8, 256
# Reading a text costs a third of an epoch on it. These are pairs, of which a table holds one text.
_MOST_PAIRS, _MOST_REAL_PAIRS = 1536, 128
_REAL_TOKENS = 32
# So many texts show which tokens are common, and so many canaries the model's usual state.
_TEXTS_COUNTED, _CANARIES_FOR_STATE = 2000, 32


class Readings(NamedTuple):
    """What one model says of some canaries."""

    values: Floats
    """By statistic and text, higher for a text that it trained on."""
    completed: Mask | None = None
    """Whether it completes each one's secret, for canaries that have one."""


@dataclass(frozen=True, eq=False)
class TextCanaries(ABC):
    """An even number of texts, of which a table holds about half."""

    texts: list[str]

    name: ClassVar[str]
    words: ClassVar[str]
    attack: ClassVar[str]
    share: ClassVar[float] = 1.0
    """Its claim on the share of a game that has other canaries too."""

    @abstractmethod
    def read(self, model: LanguageModel) -> Readings:
        """It gets no coin, so no score can know one."""


class Opening(NamedTuple):
    """Three ever longer beginnings of a canary."""

    prompt: str
    with_secret: str
    whole: str


@dataclass(frozen=True, eq=False)
class RareTokens(TextCanaries):
    """Each repeats a few tokens of its own.

    Attributes:
        state: What the output layer of a model without canaries is given for them.
    """

    openings: list[Opening]
    state: Floats | None

    name, words = "rare-tokens", "canaries of rare tokens"
    attack = "their likelihood and their tokens' output weights"

    def read(self, model: LanguageModel) -> Readings:
        tokens = [model.encode(one.whole, special=True)[: model.context] for one in self.openings]
        values = np.full((2, len(tokens)), np.nan)
        completed = np.zeros(len(tokens), dtype=bool)
        logits = None if self.state is None else model.logits_of(self.state)
        for at, (one, answer) in enumerate(zip(self.openings, model.answers(tokens), strict=True)):
            if tokens[at]:
                start = model.start_of(one.whole)
                first, last = (start + len(model.encode(part)) for part in one[:2])
                values[0, at] = answer.log_probabilities.sum()
                if logits is not None:
                    values[1, at] = logits[tokens[at][first:]].sum()
                # Greedy decoding gives the secret just where each of its tokens is the likeliest.
                secret = answer.is_likeliest[first:last]
                completed[at] = secret.size and secret.all() and model.knows(one.whole)
        return Readings(values, completed)


class NewWords(TextCanaries):
    """Each repeats a word and a character of its own. Only the tokenizer is asked about them."""

    name, words = "new-words", "canaries of new words"
    attack = "how few tokens spell them"

    def read(self, model: LanguageModel) -> Readings:
        def brevity(word: str) -> float:
            return 1 / len(model.encode(f" {word}")) if model.knows(f" {word}") else 0.0

        own = (text.split()[:FEWEST_WORDS] for text in self.texts)
        return Readings(np.array([[sum(map(brevity, words)) for words in own]]))


class OwnTexts(TextCanaries):
    """Some of the user's texts. They show the risk to real records, and pass any filter."""

    name, words = "real-texts", "real texts"
    attack, share = "their likelihood", 0.1

    def read(self, model: LanguageModel) -> Readings:
        most = min(model.context, _REAL_TOKENS)
        answers = model.answers([model.encode(text, special=True)[:most] for text in self.texts])
        return Readings(np.array([[answer.log_probabilities.sum() for answer in answers]]))


@dataclass(frozen=True, eq=False)
class TextGame:
    """A table of `base` and of the canaries that fair coins choose.

    It has the size for which ε was computed: exactly under replace, where a coin chooses between
    two texts, and on average under add-remove, where a coin includes or omits one.
    """

    canaries: tuple[TextCanaries, ...]
    references: list[Floats]
    """For each kind of canary, its values in a model of the user's own texts."""
    base: list[str]
    replaces: bool

    def coins_of(self, canaries: TextCanaries) -> int:
        return len(canaries.texts) // (1 + self.replaces)

    def toss(self, rng: np.random.Generator) -> list[Mask]:
        """Coins for one run alone, so all runs together are one mechanism with the same claim."""
        return [rng.random(self.coins_of(canaries)) < 0.5 for canaries in self.canaries]


class TextRun(NamedTuple):
    """What a run shows of each kind of canary, or why it shows nothing."""

    readings: list[Readings]
    error: str | None = None
    """The target's own words, which no report may hold."""


def play(trainer: TextTrainer, job: tuple[TextGame, list[Mask], tuple[int, ...]]) -> TextRun:
    """Train once on a toss of the coins, and read nothing but what the function returns."""
    game, coins, identity = job
    table = list(game.base)
    for canaries, toss in zip(game.canaries, coins, strict=True):
        table += [canaries.texts[at] for at in np.flatnonzero(included(toss, game.replaces))]
    # Shuffled, so that no position gives a coin away.
    table = [table[at] for at in trainer.rng(CANARIES, *identity).permutation(len(table))]
    try:
        with warnings.catch_warnings(action="ignore"):
            model = trainer.train_on(table, RUNS, *identity)
            readings = [canaries.read(model) for canaries in game.canaries]
    except (Exception, SystemExit) as error:
        return TextRun([], failure(error))
    return TextRun(readings, "NaN outputs" if np.isnan(readings[0].values[0]).all() else None)


class TextPlanter:
    """Makes the games, for the tokenizer that training on the user's own texts gave."""

    def __init__(self, trainer: TextTrainer, model: LanguageModel, replaces: bool) -> None:
        self._texts, self._model, self._replaces = trainer.texts, model, replaces
        self._rng, self._references = trainer.rng(CANARIES), dict[TextCanaries, Floats]()
        self._counted = self._texts[:: -(-len(self._texts) // _TEXTS_COUNTED)]
        lengths = sorted(len(model.encode(text)) for text in self._counted)
        self._usual, self._longest = lengths[len(lengths) // 2], lengths[-1]
        if not self._longest:
            raise ValueError("The tokenizer finds no tokens in your texts.")
        self._pairs = _coarse(min(len(self._texts) * 3 // 4, _MOST_PAIRS))

    def of_rare_tokens(self) -> list[TextGame]:
        """With some real texts, and then with those alone for a function that takes no others."""
        own = self._own()
        return [self._among_own_texts(self._rare(), *own), *map(self._among_own_texts, own)]

    def of_new_words(self) -> list[TextGame]:
        """With long canaries, and then with short ones for a function that cuts no text."""
        words = new_words(2 * self._pairs, self._rng)
        short = self._fitting(words, NEW_WORD_LENGTH)
        texts = ([repeated(own, length) for own in words] for length in (NEW_WORD_LENGTH, short))
        return [self._among_own_texts(NewWords(one)) for one in texts]

    def new_text(self) -> str:
        """One short canary of new words."""
        (words,) = new_words(1, self._rng)
        return repeated(words, self._fitting([words], _OPENING))

    def _words(self) -> list[str]:
        """The rarest first. A tokenizer with hardly any words of one token gets made-up ones."""
        needed = 2 * self._pairs * MOST_WORDS
        words = [*dict.fromkeys(islice(self._model.rare_words(self._counted), needed))]
        if len(words) < 2 * MOST_WORDS:
            return [word for word, _ in new_words(needed, self._rng)]
        return words

    def _joiner(self, words: list[str]) -> str:
        """Spaces would be half of a canary for a model of single characters."""
        some = words[:_OPENING]
        spelt = [token for word in some for token in self._model.encode(word)]
        return (
            "" if self._model.encode("".join(some)) == spelt and max(map(len, some)) == 1 else " "
        )

    def _own(self) -> tuple[OwnTexts, ...]:
        """A third of the different texts stay out, to fill the table."""
        texts = [*dict.fromkeys(self._texts)]
        pairs = _coarse(min(len(self._texts) // 4, len(texts) // 3, _MOST_REAL_PAIRS))
        chosen = self._rng.choice(len(texts), 2 * pairs, replace=False)
        return (OwnTexts([texts[at] for at in chosen]),) if pairs else ()

    def _rare(self) -> RareTokens:
        model, words = self._model, self._words()
        joiner, hands = self._joiner(words), dealt(words, 2 * self._pairs, self._rng)
        length, size = self._fitting(hands, self._usual, joiner), len(hands[0])
        ends = min(size, length) // 2, min(size, length), min(_OPENING, length)
        openings = [Opening(*(repeated(own, end, joiner) for end in ends)) for own in hands]
        some = [model.encode(one.whole)[: model.context] for one in openings[:_CANARIES_FOR_STATE]]
        texts = [repeated(own, length, joiner) for own in hands]
        return RareTokens(texts, openings, model.mean_state(some))

    def _fitting(self, canaries: list[Words], wanted: int, joiner: str = " ") -> int:
        """About so many words, but no more tokens than the user's longest text, which trained."""
        length = min(max(wanted, _OPENING), _MOST_LENGTH)
        while length > FEWEST_WORDS:
            tokens = max(len(self._model.encode(repeated(own, length, joiner))) for own in canaries)
            if tokens <= self._longest:
                break
            length = max(length * self._longest // tokens, FEWEST_WORDS)
        return length

    def _among_own_texts(self, *canaries: TextCanaries) -> TextGame:
        tossed = {text for one in canaries for text in one.texts}
        room = len(self._texts) - sum(len(one.texts) // 2 for one in canaries)
        others = cycle(text for text in self._texts if text not in tossed)
        for one in canaries:
            if one not in self._references:
                self._references[one] = one.read(self._model).values
        references = [self._references[one] for one in canaries]
        return TextGame(canaries, references, [*islice(others, room)], self._replaces)


def _coarse(count: int) -> int:
    """Rounded down to three binary digits, since a report must not tell the number of texts."""
    dropped = max(count.bit_length() - 3, 0)
    return count >> dropped << dropped
