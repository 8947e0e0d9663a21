"""Scores text records with a causal language model from Hugging Face."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.models import blind, language
from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.model.dataset import group_values, partition
from dpaudit.audit.model.finished.observation import Observation
from dpaudit.audit.model.finished.sides import (
    joined,
    joined_groups,
    rows_within_sides,
    without_overlap,
)
from dpaudit.audit.model.finished.torch_files import require_safe_torch
from dpaudit.audit.model.task import refuse_nan
from dpaudit.audit.runtime.targets import failure


def observe_texts(
    model: Any, reference: Any, given: tuple[Any, Any], group: Any, seed: int, progress: Progress
) -> Observation:
    """Each attack's scores for the members and non-members `given`. `group` is a pair, or None."""
    sides = map(_checked, given, ("members", "non-members"))
    table, member = joined(*(pd.DataFrame({"text": side}) for side in sides))
    warnings: list[str] = []
    kept = without_overlap(table, member, warnings)
    rows, texts = rows_within_sides(member)[kept], table["text"][kept].tolist()
    groups = group_values(joined_groups(group), None, len(member))
    target = _read(model, texts, "Scoring texts", progress)
    baseline = None
    if reference is None:
        warnings.append(
            "Without a --reference model, the attacks confuse easy texts with members and "
            "understate the risk. Give the model from which this one was fine-tuned."
        )
    else:
        baseline = _read(reference, texts, "Scoring texts with the reference", progress)
    for tokens in filter(None, (target, baseline)):
        refuse_nan(np.array([one.sum() if one.size else np.nan for one in tokens]), rows)
    return Observation(
        member[kept],
        rows,
        language.scores(texts, target, baseline),
        utility=np.array([-tokens.mean() for tokens in target]),
        partitions=[] if groups is None else [partition(groups[kept])],
        measure="loss",
        blind=blind.on_texts(texts, member[kept], np.random.default_rng(seed)),
        warnings=warnings,
    )


def _loaded(name: str | Path) -> tuple[Any, Any]:
    """A model and its tokenizer, as data: no code of the repository runs, and no pickle loads."""
    try:
        import transformers
    except ImportError:
        raise InputError(
            "Language models need transformers: pip install 'dpaudit[frameworks]'."
        ) from None
    require_safe_torch()
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            str(name), trust_remote_code=False, weights_only=True, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(str(name), trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"{name} does not load as a causal language model: {failure(error).splitlines()[0]}\n"
            "Give a name on Hugging Face, or a folder in which save_pretrained put both the model "
            "and its tokenizer."
        ) from error
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise InputError(
            f"{name} has no weights for {missing[0]}, which would be random. If Opacus wrapped the "
            "model, save its `_module`."
        )
    return model, tokenizer


def _checked(texts: Any, side: str) -> list[str]:
    if isinstance(texts, str | pd.DataFrame) or not hasattr(texts, "__iter__"):
        raise InputError(f"A language model needs the {side} as a list of texts.")
    texts = list(texts)
    for row, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"Row {row} of the {side} holds no text. Give each record some.")
    return list(texts)


def _read(source: Any, texts: list[str], stage: str, progress: Progress) -> list[Floats]:
    model, tokenizer = source if isinstance(source, tuple) else _loaded(source)
    was_training, found = model.training, []
    try:
        for tokens in language.token_log_probabilities(model.eval(), tokenizer, texts):
            found.append(tokens)
            progress(stage, len(found), len(texts))
    except Exception as error:
        raise TargetError(
            f"The language model failed with {failure(error)}\nCheck that the tokenizer is its own."
        ) from error
    finally:
        model.train(was_training)
    if not any(tokens.size for tokens in found):
        raise InputError("The tokenizer finds no tokens. Save it beside the model.")
    return found
