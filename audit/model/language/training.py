"""Calls `train(texts)`, and learns from a few calls what the canaries must be made for."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from dpaudit.attacks.models.language import LanguageModel
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import AuditError, TargetError
from dpaudit.audit.model.trainer import REMEMBERED_CALIBRATION
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.patching import replaced
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.seeds.requests import Requests, watching
from dpaudit.audit.runtime.seeds.restarts import Rows
from dpaudit.audit.runtime.seeds.trial import Caller, SeedTrial
from dpaudit.audit.runtime.seeds.wrappers import AsFresh
from dpaudit.audit.runtime.targets import Target, failure, open_parameters

PILOT, CANARIES, COINS, RUNS = range(4)
"""The uses of randomness, which must not share any."""
# A seed or a vocabulary shows on any table, and training on a small one is quick.
_FEW_TEXTS = 24
_ASKED_TEXTS, _ASKED_TOKENS = 4, 16
# Of each draw. Fresh noise repeats so many signs once in 2⁶⁴ times.
_SIGNS = 64
# In multiplications of a forward pass: what a call of a layer costs besides, and what the
# optimizer spends on a weight. Measured on GPT-2s of 30,000 and of 82 million weights.
_PER_LAYER, _PER_TRAINED_WEIGHT = 2e6, 100


@dataclass(frozen=True, eq=False)
class TextTrainer:
    """A training function with its texts. It travels to each worker once."""

    train: Target
    texts: list[str]
    seed: int

    def rng(self, *identity: int) -> np.random.Generator:
        """The audit's own randomness, which the target can neither see nor reset."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=identity))

    def train_on(self, texts: list[str], *identity: int) -> LanguageModel:
        """A model, from the random state that `identity` names."""
        return _call(self.train, texts, self.reseed(*identity))

    def reseed(self, *identity: int) -> np.random.Generator:
        return reseed(self.train, np.random.SeedSequence(self.seed, spawn_key=identity))


@dataclass
class Work:
    """The multiplications in a model's layers. They are counted so that no clock plans the runs."""

    total: float = 0.0

    def add(self, layer: torch.nn.Module, given: Any, output: Any) -> None:
        weight = layer._parameters.get("weight")
        if weight is not None and isinstance(output, torch.Tensor) and output.ndim:
            is_product = weight.ndim == 2 and not isinstance(layer, torch.nn.Embedding)
            uses = is_product * output.numel() / max(output.shape[-1], 1)
            uses += _PER_TRAINED_WEIGHT * (weight.requires_grad and layer.training)
            self.total += _PER_LAYER + uses * weight.numel()


@contextmanager
def counting() -> Iterator[Work]:
    work = Work()
    with torch.nn.modules.module.register_module_forward_hook(work.add):
        yield work


@contextmanager
def on_own_texts() -> Iterator[None]:
    """Any failure on the user's own texts is theirs to fix."""
    try:
        with stoppable():
            yield
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        raise TargetError(
            f"Training on your texts, or asking the model, failed with {failure(error)}\n"
            "The function is called as train(texts) with a list of strings, and returns a causal "
            "or masked language model from Hugging Face and its tokenizer."
        ) from error


class TrialTraining(NamedTuple):
    """What training on a few texts shows, without any canary being judged."""

    vocabulary: dict[str, int]
    trained: bool
    sets_seeds: bool
    noise: list[bool]
    """The signs of some of torch's Gaussian draws, from the first forward pass on."""
    is_of_opacus: bool
    """Whether Opacus drew some, which shows that they are the noise of the guarantee."""


def probe(trainer: TextTrainer, added: Sequence[str] = (), number: int = 1) -> TrialTraining:
    """Train on a few texts and those `added`. If it needs more, half of them fill a whole table."""
    with stoppable(), warnings.catch_warnings(action="ignore"):
        with suppress(Exception, SystemExit):
            if (found := _probe(trainer, [*_few(trainer.texts), *added], number)).trained:
                return found
        texts = cycle([*trainer.texts[::2], *added])
        return _probe(trainer, [*islice(texts, len(trainer.texts))], number)


def _probe(trainer: TextTrainer, texts: list[str], number: int) -> TrialTraining:
    noise, callers = list[bool](), set[str]()

    def noted(draw: Callable[..., torch.Tensor], *args: Any, **keywords: Any) -> torch.Tensor:
        drawn = draw(*args, **keywords)
        if work.total and drawn.any():
            noise.extend((drawn.flatten()[:_SIGNS] > 0).tolist())
            callers.add(sys._getframe(1).f_globals.get("__name__", "").partition(".")[0])
        return drawn

    rng = trainer.reseed(PILOT, number)
    with ExitStack() as stack, counting() as work, watching(Requests()) as requests:
        for name in ("normal", "randn", "randn_like"):
            stack.enter_context(replaced(torch, name, partial(noted, getattr(torch, name))))
        vocabulary = _call(trainer.train, texts, rng).tokenizer.get_vocab()
    seeds = bool(requests.seeds) or isinstance(trainer.train, AsFresh)
    signs = noise if len(noise) >= _SIGNS else []
    return TrialTraining(vocabulary, work.total > 0, seeds, signs, "opacus" in callers)


def seed_trial(target: Target, texts: list[str], claim: Claim | None, seed: int) -> SeedTrial:
    """Tries the function for noise that is the same in every fresh run."""

    def tried_on(some: list[str]) -> SeedTrial:
        def output(train: Target, rows: Rows, rng: np.random.Generator) -> Any:
            with stoppable(), warnings.catch_warnings(action="ignore"):
                with counting() as work:
                    model = _call(train, [some[row] for row in rows], rng)
                if not work.total and some is not texts:
                    raise ValueError("So few texts fill no batch, and no noise is drawn.")
                asked = [model.encode(text)[:_ASKED_TOKENS] for text in some[:_ASKED_TEXTS]]
                asked = [tokens[: model.context] for tokens in asked]
                return [answer.log_probabilities for answer in model.answers(asked)]

        caller = Caller(claim, len(some), output, counts_as_run=False)
        return SeedTrial(target, caller, seed)

    trial = tried_on(_few(texts))
    return tried_on(texts) if trial.failed else trial


def _few(texts: list[str]) -> list[str]:
    return texts[:: max(2, -(-len(texts) // _FEW_TEXTS))]


def _call(train: Target, texts: list[str], rng: np.random.Generator) -> LanguageModel:
    offered = {"rng": rng} if "rng" in open_parameters(train) else {}
    with REMEMBERED_CALIBRATION.applied():
        returned = train(list(texts), **offered)
    model, tokenizer = returned if isinstance(returned, tuple | list) else (returned, None)
    if not isinstance(model, torch.nn.Module) or tokenizer is None:
        raise TargetError(
            f"The function gave a {type(model).__name__} where a pair (model, tokenizer) belongs. "
            "Return a language model from Hugging Face, and then its tokenizer."
        )
    if type(tokenizer).__module__ == "tokenizers":
        from transformers import PreTrainedTokenizerFast

        unknown = getattr(tokenizer.model, "unk_token", None)
        wrap: Any = PreTrainedTokenizerFast
        tokenizer = wrap(tokenizer_object=tokenizer, unk_token=unknown)
    return LanguageModel(model.eval(), tokenizer)
