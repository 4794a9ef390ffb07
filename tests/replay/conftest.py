import pytest

from nbtrain.views.hosts import environment


@pytest.fixture
def names(monkeypatch):
    """Stands for a notebook's variables."""
    monkeypatch.setattr(environment, "variables", lambda: variables)
    variables = {}
    return variables
