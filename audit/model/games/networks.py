"""The games that only a function which trains torch layers can play."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from dpaudit.audit.model.games.game import CanaryGame, OneCanary
from dpaudit.audit.model.games.initial_weights import InitialWeights
from dpaudit.audit.model.games.orthogonal import with_orthogonal_canaries
from dpaudit.audit.model.games.planting import DISTANT, FAR_REACH, SCATTERED, Planter
from dpaudit.audit.model.task import network_in


def from_known_weights(planter: Planter) -> Iterator[CanaryGame]:
    """Reads the weights where it can, and else the answers. The user's attacks get one canary."""
    if "torch" not in sys.modules:
        return
    from dpaudit.audit.model.games.chosen_weights import in_one_layer

    weights, game = InitialWeights(int(planter.rng.integers(2**31))), None
    if network_in(planter.model) is not None:
        # Not every module can be asked with other weights, or for gradients.
        with suppress(Exception, SystemExit):
            game = in_one_layer(planter, weights)
    if game is not None:
        yield game
    else:
        with weights.fixed() as drawn:
            planter.train(planter.real)
        if not drawn:
            return
        yield from with_orthogonal_canaries(planter, weights)
    kind = DISTANT if planter.has_floats else SCATTERED
    sides = planter.sides(kind, 1, FAR_REACH)
    yield OneCanary(kind, planter.task, planter.blank_base(1), *sides, 8, weights=weights)
