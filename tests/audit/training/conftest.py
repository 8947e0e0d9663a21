import pytest


@pytest.fixture
def quick_start(monkeypatch):
    """Saves each audit the seconds that importing torch takes."""
    from tests.audit.training.forking import ForkedChild

    monkeypatch.setattr("dpaudit.audit.training.launch.start", ForkedChild)
