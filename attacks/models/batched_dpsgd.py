"""DP-SGD for many small models at once, held as one tensor per parameter.

It is for shadow models and experiments. Its random numbers are not fit to protect real data.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

Parameters = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]

# Opacus adds this to each norm before it divides.
_NORM_GUARD = 1e-6
# Numbers in one step's per-example gradients or activations. More would spill from the cache.
_WORKING_SET = {"cpu": 2**22, "cuda": 2**28}


def cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    """The loss of each example, from logits."""
    # A softmax over a few classes is several times quicker along the first axis than the last.
    return -outputs.movedim(-1, 0).log_softmax(0).gather(0, labels.unsqueeze(0)).squeeze(0)


@dataclass(frozen=True)
class BatchedDpsgd:
    """A recipe for DP-SGD with Poisson sampling, as Opacus runs it over `torch.optim.SGD`.

    It is also a training function, `recipe(x, y)`, whose shadow models are trained all at once.
    It draws on torch's global generator, which is not fit to protect real data.

    Attributes:
        build: Returns a freshly initialised module.
        noise_multiplier: The noise's standard deviation, over `max_grad_norm`.
        max_grad_norm: The norm to which each example's whole gradient is clipped.
        sample_rate: The chance that a step draws a row.
        steps: How many steps each model takes.
        learning_rate: With `momentum`, as in `torch.optim.SGD`.
        loss: Maps a batch's outputs and labels to one loss per example. By default it is the
            cross-entropy of logits, for labels 0, 1, 2…
        device: Where to train, such as `cuda`.
    """

    build: Callable[[], nn.Module]
    noise_multiplier: float
    max_grad_norm: float
    sample_rate: float
    steps: int
    learning_rate: float
    _: KW_ONLY
    momentum: float = 0.0
    loss: Loss = cross_entropy
    device: str = "cpu"

    def __post_init__(self) -> None:
        demands = {
            "noise_multiplier": ("at least 0", self.noise_multiplier >= 0),
            "max_grad_norm": ("above 0", self.max_grad_norm > 0),
            "sample_rate": ("above 0 and at most 1", 0 < self.sample_rate <= 1),
            "steps": (
                "a whole number above 0",
                isinstance(self.steps, Integral) and self.steps > 0,
            ),
        }
        for name, (demand, met) in demands.items():
            if not met:
                raise ValueError(f"{name} must be {demand}, but is {getattr(self, name)!r}.")
        if isinstance(self.build, nn.Module):
            raise ValueError("build is a module. Give a function or class that makes a new one.")

    def __call__(self, x: Any, y: Any) -> nn.Module:
        """One model, trained on all rows."""
        return self.train_many(x, y, torch.ones(1, len(x), dtype=torch.bool))[0]

    def train_many(self, x: Any, y: Any, members: Any) -> list[nn.Module]:
        """One model for each row of `members`, a boolean matrix of models by records."""
        members = torch.as_tensor(members, dtype=torch.bool, device=self.device)
        if members.ndim != 2 or not len(members) or not members.shape[1] == len(x) == len(y):
            raise ValueError(
                f"members has shape {tuple(members.shape)}, for {len(x):,} rows and {len(y):,} "
                "labels. Give it a row for each model, and a column for each record."
            )
        modules = [self.build().to(self.device) for _ in members]
        dtype = next(modules[0].parameters()).dtype
        x, y = (_tensor(values, dtype, self.device) for values in (x, y))
        clipper = Clipper(modules[0], self.loss, self.max_grad_norm, x[:2])
        batch = self.sample_rate * int(members.sum(1).max()) + 1
        room = _WORKING_SET.get(x.device.type, _WORKING_SET["cpu"])
        size = max(1, int(room / (batch * clipper.width)))
        for start in range(0, len(modules), size):
            group = slice(start, start + size)
            self._train(modules[group], clipper, x, y, members[group])
        return modules

    def _train(
        self, modules: list[nn.Module], clipper: "Clipper", x: Tensor, y: Tensor, members: Tensor
    ) -> None:
        stack = Stack(self, modules, clipper, self.sample_rate * members.sum(1).clamp(min=1))
        for rows, drawn in poisson_batches(members, self.sample_rate, self.steps):
            noise = {name: torch.randn_like(value) for name, value in stack.parameters.items()}
            features = x.index_select(0, rows.flatten()).view(*rows.shape, *x.shape[1:])
            stack.step(features, y[rows], drawn, noise)
        stack.copy_into(modules)


class Stack:
    """The trainable parameters of several models, stacked along a first axis."""

    def __init__(
        self,
        recipe: BatchedDpsgd,
        modules: list[nn.Module],
        clipper: "Clipper",
        expected_batch: Tensor,
    ) -> None:
        self._recipe, self._clipper = recipe, clipper
        self._expected_batch = expected_batch.floor().clamp(min=1)
        trained = [_trainable(module) for module in modules]
        self.parameters = _stacked(trained)
        self._fixed = _stacked([_fixed(module) for module in modules])
        self._velocity = {name: torch.zeros_like(p) for name, p in self.parameters.items()}

    def step(self, x: Tensor, y: Tensor, drawn: Tensor, noise: Parameters) -> None:
        """One step on a batch per model. `drawn` is False for padding, and `noise` is N(0, 1)."""
        recipe = self._recipe
        sums = vmap(self._clipper.clipped_sum, randomness="different")(
            self.parameters, self._fixed, x, y, drawn
        )
        for name, value in self.parameters.items():
            gradient = sums[name].add_(
                noise[name], alpha=recipe.noise_multiplier * recipe.max_grad_norm
            )
            gradient /= self._expected_batch.view(-1, *[1] * (value.ndim - 1))
            if recipe.momentum:
                gradient = self._velocity[name].mul_(recipe.momentum).add_(gradient)
            value.sub_(gradient, alpha=recipe.learning_rate)

    def copy_into(self, modules: list[nn.Module]) -> None:
        for index, module in enumerate(modules):
            for name, value in _trainable(module).items():
                value.copy_(self.parameters[name][index])


class Clipper:
    """Sums one model's per-example gradients, each clipped to a norm over all parameters.

    Where plain linear layers hold every trainable parameter, an example's gradient is the outer
    product of a layer's input and its output's gradient. Its norm and the weighted sum then need
    no per-example gradients at all.
    """

    def __init__(self, module: nn.Module, loss: Loss, max_grad_norm: float, sample: Tensor) -> None:
        if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules()):
            raise ValueError("Batch normalisation mixes examples. Use GroupNorm or LayerNorm.")
        self._module, self._loss, self._max_grad_norm = copy.deepcopy(module), loss, max_grad_norm
        self._linear = _plain_linear_layers(self._module, sample)
        self.width = (
            sum(layer.in_features + layer.out_features for layer in self._linear.values())
            if self._linear
            else sum(value.numel() for value in _trainable(module).values())
        )
        """About how many numbers one example takes in a step."""

    def clipped_sum(
        self, parameters: Parameters, fixed: Parameters, x: Tensor, y: Tensor, drawn: Tensor
    ) -> Parameters:
        if self._linear:
            return self._from_outer_products({**parameters, **fixed}, x, y, drawn)

        def loss(values: Parameters, example: Tensor, label: Tensor) -> Tensor:
            outputs = functional_call(self._module, (values, fixed), example.unsqueeze(0))
            return self._loss(outputs, label.unsqueeze(0)).sum()

        each = vmap(grad(loss), in_dims=(None, 0, 0), randomness="different")(parameters, x, y)
        squares = [_squared_norms(g.reshape(len(x), -1)) for g in each.values()]
        weights = self._weights(squares, drawn)
        return {name: torch.tensordot(weights, g, dims=1) for name, g in each.items()}

    def _from_outer_products(
        self, values: Parameters, x: Tensor, y: Tensor, drawn: Tensor
    ) -> Parameters:
        def loss(nudges: Parameters) -> tuple[Tensor, Parameters]:
            inputs: Parameters = {}

            def nudge(name: str, _: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
                inputs[name] = args[0].detach()
                return output + nudges[name]

            with ExitStack() as hooks:
                for name, layer in self._linear.items():
                    hooks.enter_context(layer.register_forward_hook(partial(nudge, name)))
                return self._loss(functional_call(self._module, values, x), y).sum(), inputs

        zero = torch.zeros((), dtype=next(iter(values.values())).dtype, device=x.device)
        zeros = {n: zero.expand(len(x), layer.out_features) for n, layer in self._linear.items()}
        slopes, inputs = grad(loss, has_aux=True)(zeros)
        squares = [
            _squared_norms(slopes[name]) * (_squared_norms(inputs[name]) + (layer.bias is not None))
            for name, layer in self._linear.items()
        ]
        weights = self._weights(squares, drawn).unsqueeze(1)
        sums = {}
        for name, slope in slopes.items():
            weighted = slope * weights
            sums[f"{name}weight"] = weighted.T @ inputs[name]
            sums[f"{name}bias"] = weighted.sum(0)
        return sums

    def _weights(self, squares: list[Tensor], drawn: Tensor) -> Tensor:
        norms = torch.stack(squares).sum(0).sqrt()
        return (self._max_grad_norm / (norms + _NORM_GUARD)).clamp(max=1) * drawn


def poisson_batches(members: Tensor, rate: float, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Per step, each model's row numbers, padded to one length, and which of them were drawn.

    The gaps between drawn rows are geometric, so a step costs a batch and not the whole table.
    """
    sizes = members.sum(1, keepdim=True)
    own_rows = members.to(torch.int8).argsort(dim=1, descending=True, stable=True)
    expected = rate * int(sizes.max())
    gaps = torch.empty(len(members), int(expected + 4 * expected**0.5) + 2, device=members.device)
    for _ in range(steps):
        places = torch.full_like(sizes, -1)
        while (places[:, -1:] < sizes).any():
            steps_on = gaps.geometric_(rate) if rate < 1 else gaps.fill_(1)
            places = torch.cat([places, places[:, -1:] + steps_on.long().cumsum(1)], dim=1)
        drawn = places[:, 1:] < sizes
        width = max(1, int(drawn.sum(1).max()))
        drawn = drawn[:, :width]
        yield own_rows.gather(1, places[:, 1 : width + 1] * drawn), drawn


def _plain_linear_layers(module: nn.Module, sample: Tensor) -> dict[str, nn.Linear]:
    """Linear layers by the prefix of their parameters, or none unless the short cut is exact.

    It is where they hold all that is trained, and each weight is used once, on a matrix.
    """
    layers = {
        f"{name}." if name else "": layer
        for name, layer in module.named_modules()
        if type(layer) is nn.Linear and all(p.requires_grad for p in layer.parameters())
    }
    held = [id(p) for layer in layers.values() for p in layer.parameters()]
    if sorted(held) != sorted(id(p) for p in module.parameters() if p.requires_grad):
        return {}
    calls: list[tuple[int, tuple[int, ...]]] = []
    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers.values():
            hooks.enter_context(
                layer.register_forward_hook(
                    lambda called, args, _: calls.append((id(called), tuple(args[0].shape[:-1])))
                )
            )
        outputs = module(sample)
    once_each = sorted(calls) == sorted((id(layer), (len(sample),)) for layer in layers.values())
    return layers if once_each and _parameter_uses(outputs) == len(held) else {}


def _parameter_uses(outputs: Tensor) -> int:
    """How many times the graph behind `outputs` reads a trainable parameter."""
    uses, seen, waiting = 0, set(), [outputs.grad_fn]
    while waiting:
        node = waiting.pop()
        uses += hasattr(node, "variable")
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return uses


def _squared_norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows.contiguous(), dim=1)
    return norms.square()


def _trainable(module: nn.Module) -> Parameters:
    return {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}


def _fixed(module: nn.Module) -> Parameters:
    frozen = {name: p.detach() for name, p in module.named_parameters() if not p.requires_grad}
    return {**frozen, **dict(module.named_buffers())}


def _stacked(models: list[Parameters]) -> Parameters:
    return {name: torch.stack([model[name] for model in models]) for name in models[0]}


def _tensor(values: Any, dtype: torch.dtype, device: str) -> Tensor:
    tensor = torch.as_tensor(values, device=device)
    return tensor.to(dtype if tensor.is_floating_point() else torch.long)
