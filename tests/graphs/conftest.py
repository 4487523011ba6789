import pytest
from graph_kit import PLACES, accelerator_for


@pytest.fixture(params=PLACES)
def accelerator(request, monkeypatch):
    return accelerator_for(request.param, monkeypatch)
