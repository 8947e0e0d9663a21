import pytest

from tests.audit.pipeline.cases import PIPELINES


@pytest.mark.parametrize("pipeline", PIPELINES, ids=lambda one: one.name)
def test_each_pipeline_gets_its_verdict_and_cause(pipeline):
    pipeline.check()
