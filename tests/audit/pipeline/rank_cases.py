"""Training in several processes, and claims per person or per client."""

import pandas as pd

from dpaudit import theory
from tests.audit.pipeline.cases import Pipeline, cases_of, people
from tests.audit.training.cases import AS_WRITTEN

USUAL, EVERYONE = theory.dpsgd(2, 0.2, 10), theory.gdp(10**0.5 / 2)
TWO, NO_DATA, CLIENT = {"processes": 2}, {"data": None}, {"unit": "client"}

_RANKS = {
    "": None,
    "shares": None,
    "one_batch noise_after": None,
    "workers": None,
    "no_noise": "noise",
    "shares too_little": "noise",
    "same_seed": "randomness",
    "no_shards": "sampling",
}
_CLIENTS = {
    "one_gradient": (USUAL, None),
    "one_gradient too_little": (USUAL, "noise"),
    "row_by_row": (USUAL, "sampling"),
    "shares": (USUAL, None),
    "shares too_little": (USUAL, "noise"),
    "shares everyone": (EVERYONE, None),
    "noise_by_cohort": (USUAL, "unprotected-state"),
    "uneven capped": (USUAL, None),
    "uneven": (USUAL, "noise"),
    "everyone mean_of_weights": (EVERYONE, None),
    # A cohort of fixed size amplifies as Poisson's does, at twice the move.
    "fixed_cohort mean_of_weights": (theory.dpsgd(1, 0.2, 10), None),
    # A client moves the count by 1/2, and its noise is 2.
    "adaptive": (theory.dpsgd((1 / 4 + 1 / 16) ** -0.5, 0.2, 10), None),
    "adaptive exact_count": (USUAL, "noise"),
}


def _one_larger_client(path, seed):
    """It has 5 rows for the others' 4, and its place in the file is not that of its number."""
    table = people(seed).iloc[::-1]
    pd.concat([table, table[table.client == 40][:1]]).to_csv(path, index=False)


BY_ROWS = [
    Pipeline(f"clients.py {variant}", USUAL, cause, CLIENT, write=_one_larger_client)
    for variant, cause in (("by_rows", "noise"), ("by_rows capped", None))
]
PIPELINES = [
    *BY_ROWS,
    *(
        Pipeline(f"ranks.py {variant}".strip(), USUAL, cause, options)
        for variant, cause in _RANKS.items()
        for options in (TWO, TWO | NO_DATA)
    ),
    Pipeline("ranks.py shards_overlap", USUAL, "sampling", TWO),
    Pipeline("ranks.py spawn shares", USUAL),
    Pipeline("ranks.py spawn shares too_little", USUAL, "noise"),
    Pipeline("ddp.py", 1.5, None, NO_DATA, AS_WRITTEN),
    Pipeline("ddp.py --broken", 1.5, "noise", NO_DATA, AS_WRITTEN),
    *(Pipeline(f"clients.py {variant}", *truth, CLIENT) for variant, truth in _CLIENTS.items()),
    Pipeline("clients.py row_by_row", USUAL),
]
CASES = cases_of(PIPELINES)
