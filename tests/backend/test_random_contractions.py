"""Random products and convolutions. `scripts/sweep_kernels.py` runs many more."""

import pytest
from backend.random_contractions import convolution, failures, product, small_product
from backend.random_layers import gradients, layers


@pytest.mark.usefixtures("checked_build")
@pytest.mark.parametrize(
    ("new_case", "count"),
    [(product, 100), (small_product, 40), (convolution, 25), (layers, 16), (gradients, 4)],
)
def test_in_the_checked_build(new_case, count):
    assert not list(failures(new_case, 0, count))


@pytest.mark.usefixtures("checked_build", "tiles_of_avx512")
def test_layers_with_the_tiles_of_avx512():
    assert not list(failures(layers, 2, 8))
