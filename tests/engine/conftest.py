import pytest

from mp_polarmask.engine import hooks


@pytest.fixture
def without_plots(monkeypatch):
    """Skip curves.png, which takes about a third of a short training run."""
    monkeypatch.setattr(hooks, "plot_metrics", lambda _: None)
