import pytest
from models.zoo import MODELS

import shark


@pytest.mark.parametrize("name", MODELS)
def test_a_model_compiles_as_it_comes_and_matches_its_framework(name):
    assert shark.SharkRunner(*MODELS[name](real=False)).relative_error < 2e-5
