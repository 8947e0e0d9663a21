"""Statistics from OpenDP, each claiming ε = 1 for add-remove neighbours. See docs/libraries.md."""

import opendp.prelude as dp

dp.enable_features("contrib")

_AGES = dp.vector_domain(dp.atom_domain(T=float, nan=False)), dp.symmetric_distance()
_COUNT = _AGES >> dp.t.then_count()
_TOTAL = _AGES >> dp.t.then_clamp((0.0, 100.0)) >> dp.t.then_sum()


def _with_noise(statistic, epsilon):
    return dp.binary_search_chain(lambda scale: statistic >> dp.m.then_laplace(scale), 1, epsilon)


_NOISY_COUNT, _NOISY_TOTAL = _with_noise(_COUNT, 1.0), _with_noise(_TOTAL, 1.0)
_HALF_COUNT, _HALF_TOTAL = _with_noise(_COUNT, 0.5), _with_noise(_TOTAL, 0.5)


def count(ages):
    return _NOISY_COUNT(ages)


def total(ages):
    return _NOISY_TOTAL(ages)


def mean(ages):
    return _HALF_TOTAL(ages) / max(_HALF_COUNT(ages), 1)
