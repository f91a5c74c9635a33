import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdk.kernels.compose import Composer


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 300), st.integers(1, 5))
def test_composer_matches_numpy_where(height, width, region_count, batch_size):
    rng = np.random.default_rng(region_count)
    image, fill = rng.integers(256, size=(2, height, width, 3), dtype=np.uint8)
    region_labels = rng.integers(region_count, size=(height, width))
    visible = rng.random((batch_size, region_count)) < 0.5
    out = np.empty((batch_size, height, width, 3), np.uint8)
    Composer(image, fill, region_labels)(visible, out)
    assert np.array_equal(out, np.where(visible[:, region_labels, None], image, fill))


def test_composer_rejects_missing_visibility_flag():
    image = np.zeros((2, 2, 3), np.uint8)
    composer = Composer(image, image, np.arange(4).reshape(2, 2))
    with pytest.raises(ValueError, match=r"every region \(4\), got 3"):
        composer(np.ones((1, 3), bool), image[None].copy())
