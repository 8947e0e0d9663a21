import pytest

from tests.audit.pipeline.jax_cases import PIPELINES

QUICK = ("with_jax.py optax", "with_jax.py never_split", "correlated.py banded 1.94 2 cyclic")


@pytest.mark.parametrize("name", QUICK)
def test_each_pipeline_gets_its_verdict_and_cause(name):
    {one.name: one for one in PIPELINES}[name].check()
