import pytest

from secure_fed.learning import resnets


@pytest.fixture(scope="module")
def unpretrained():
    """ResNets keep their random weights, and need no file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resnets, "_load", lambda net, model: None)
        yield
