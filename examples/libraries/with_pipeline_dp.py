"""Counts by region from PipelineDP, each claiming ε = 1. See docs/libraries.md."""

import pipeline_dp as dp

REGIONS = ["east", "islands", "north", "south", "west"]


def _counts(table, delta, regions):
    accountant = dp.NaiveBudgetAccountant(total_epsilon=1, total_delta=delta)
    settings = dp.AggregateParams(
        [dp.Metrics.COUNT], max_partitions_contributed=1, max_contributions_per_partition=1
    )
    extractors = dp.DataExtractors(lambda row: row[0], lambda row: row[1], lambda row: 0)
    rows = enumerate(table["region"])  # An empty list would make it raise.
    result = dp.DPEngine(accountant, dp.LocalBackend()).aggregate(
        rows, settings, extractors, regions
    )
    accountant.compute_budgets()
    return [(region, metrics.count) for region, metrics in result]


def as_returned(table):
    """The regions are public, but come in the order of their first records."""
    return _counts(table, 0, REGIONS)


def public_regions(table):
    return sorted(as_returned(table))


def private_regions(table):
    """At δ = 1e-6."""
    return dict(sorted(_counts(table, 1e-6, None)))
