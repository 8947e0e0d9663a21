"""Reads autograd's graph: which weights a loss trains, and which data it was computed from."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from dpaudit.attacks.gradients.step import Array, norm

_MOST_NODES = 20_000


def nodes_behind(losses: list[torch.Tensor]) -> list[Any]:
    nodes = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        if len(nodes) < _MOST_NODES:
            fresh = dict.fromkeys(one for one, _ in node.next_functions if one and one not in seen)
            seen.update(fresh)
            nodes += fresh
    return nodes


def weights_in(nodes: list[Any]) -> list[torch.Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]


def data_in(nodes: list[Any]) -> Iterator[torch.Tensor]:
    """What the backward pass keeps and does not train: inputs, labels and frozen weights."""
    for node in nodes:
        kind: Any = type(node)
        for name in _saved_names(kind):
            with suppress(Exception):
                # A hook would run part of the model again, as in activation checkpointing.
                if getattr(node, f"_raw{name}").unpack_hook is None:
                    saved = getattr(node, name)
                    if type(saved) is torch.Tensor and not saved.requires_grad and saved.ndim:
                        yield saved


@cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def is_along(first: Array, second: Array, tolerance: float) -> bool:
    """Whether one is a multiple of the other."""
    if first.shape != second.shape or not (size := norm(first) * norm(second)):
        return False
    return abs(float(first.astype(float) @ second.astype(float))) > (1 - tolerance) * size
