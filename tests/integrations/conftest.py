import pytest


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its settings for the whole process, and in the environment."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
