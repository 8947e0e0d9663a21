"""The games that only a function which trains a network can play."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from dpaudit.attacks.models.layers import Network, Weights, as_array
from dpaudit.audit.model.games.chosen_weights import in_one_layer
from dpaudit.audit.model.games.drawn_networks import drawn_network
from dpaudit.audit.model.games.game import CanaryGame, OneCanary
from dpaudit.audit.model.games.initial_weights import InitialWeights
from dpaudit.audit.model.games.orthogonal import with_orthogonal_canaries
from dpaudit.audit.model.games.planting import DISTANT, SCATTERED, Planter
from dpaudit.audit.model.task import network_in, outputs_of


class TorchModule:
    """The `WeightReader` of a model that is or holds one."""

    def weights(self, model: Any) -> Weights:
        return {name: as_array(value) for name, value in network_in(model).named_parameters()}

    def network(self, model: Any, classes: NDArray[Any] | None) -> Network:
        from dpaudit.attacks.models.torch_network import TorchNetwork  # It loads torch.

        return TorchNetwork(network_in(model), partial(outputs_of, model, sharp=False), classes)


def from_known_weights(planter: Planter) -> Iterator[CanaryGame]:
    """Reads the weights where it can, and else the answers. The user's attacks get one canary."""
    weights, game = InitialWeights(int(planter.rng.integers(2**31))), None
    if network_in(planter.model) is not None:
        # Not every module can be asked with other weights, or for gradients.
        with suppress(Exception, SystemExit):
            game = in_one_layer(planter, weights, TorchModule())
    if not (game and game.weights and game.weights.factors):
        # Large weights may overflow.
        with suppress(Exception, SystemExit):
            if found := drawn_network(planter):
                weights = replace(weights, layers=found.layers)
                game = in_one_layer(planter, weights, found)
    if game is not None:
        yield game
    elif weights.layers or _initialises_torch_layers(planter, weights):
        yield from with_orthogonal_canaries(planter, weights)
    else:
        return
    kind = DISTANT if planter.has_floats else SCATTERED
    sides = planter.sides(kind, 1)
    yield OneCanary(kind, planter.task, planter.blank_base(1), *sides, 8, weights=weights)


def _initialises_torch_layers(planter: Planter, weights: InitialWeights) -> bool:
    if "torch" not in sys.modules:
        return False
    with weights.fixed() as drawn:
        planter.train(planter.real)
    return bool(drawn)
