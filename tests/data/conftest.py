import pytest
from data_kit import make_model


@pytest.fixture
def model(tmp_path):
    """A folder with a tiny tokenizer and a ChatML template."""
    return make_model(tmp_path / "model")
