"""Statistics from OpenDP, each claiming ε = 1 for add-remove neighbours. See docs/libraries.md."""

from functools import cache

import opendp.prelude as dp

dp.enable_features("contrib")

_AGES = dp.vector_domain(dp.atom_domain(T=float, nan=False)), dp.symmetric_distance()
_SCHEMA = {"region": str, "age": int}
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


@cache
def _by_region():
    """The search for the scale takes a second or more, and needs no data."""
    import polars as pl

    context = dp.Context.compositor(
        pl.LazyFrame(schema=_SCHEMA),
        dp.unit_of(contributions=1),
        dp.loss_of(epsilon=1.0),
        split_evenly_over=1,
        margins=[dp.polars.Margin(by=["region"], max_length=100_000)],
    )
    groups = context.query().group_by("region")
    query = groups.agg(dp.len(signed=True), pl.col("age").dp.sum((0, 100)))
    return query.with_keys(pl.DataFrame({"region": ["north", "south"]})).resolve()


def by_region(table):
    """With the Polars API: a count and a sum of ages for each of some public regions."""
    import polars as pl

    records = pl.LazyFrame({name: list(table[name]) for name in _SCHEMA}, _SCHEMA)
    return _by_region()(records).collect().sort("region").to_dict(as_series=False)
