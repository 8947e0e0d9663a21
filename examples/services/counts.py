"""Query services over a column of 0 and 1. Each claims ε = 1 in total."""

import numpy as np

from dpaudit.teaching import Defences, ReleaseService


def no_budget(values):
    """Spends all of ε on each query, and never refuses."""
    return lambda rows: values[rows].sum() + np.random.laplace()


def ten_answers(values, scale=10):
    """Correct: ten answers at ε = 0.1 each."""
    answers = iter(range(10))

    def ask(rows):
        if next(answers, None) is None:
            return None
        return values[rows].sum() + np.random.laplace(scale=scale)

    return ask


def trail_only(values, rng):
    """The reference service, refusing queries that resemble earlier ones, with no budget."""
    defences = Defences(trail="refuse")
    return ReleaseService(values, query_epsilon=0.5, defences=defences, rng=rng).sum
