import pytest


@pytest.fixture
def quick_start(monkeypatch):
    """Saves each audit the seconds that importing torch takes."""
    from experiments.benchmarks._forked_child import ForkedChild

    monkeypatch.setattr("dpaudit.audit.training.process.start", ForkedChild)
