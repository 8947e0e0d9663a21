"""The games that test a training function's claim.

To add one, write a file with a `CanaryGame`, which says what to read of a model and which attacks
to fit, and a function that yields it from a `Planter`. Then list that function here.
"""

from dpaudit.audit.model.games.kept_rows import with_kept_rows
from dpaudit.audit.model.games.networks import from_known_weights
from dpaudit.audit.model.games.orthogonal import with_orthogonal_canaries
from dpaudit.audit.model.games.planting import with_many_canaries, with_one_canary

DESIGNERS = (
    with_kept_rows,
    with_many_canaries,
    with_orthogonal_canaries,
    with_one_canary,
    from_known_weights,
)
