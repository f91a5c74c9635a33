import numpy as np
import pytest
import torch
from torch import nn

from export.training.cell_offset import measure_cell_offset
from export.training.extraction import FeatureExtractor
from sdk.imaging.geometry import Preprocessing


@pytest.mark.parametrize(("padding", "expected"), [((0, 0), (0, 0)), ((0, 3), (-3 / 8, 0)), ((3, 0), (0, -3 / 8))])
def test_measure_cell_offset_recovers_the_shift_caused_by_padding(padding, expected):
    pool = nn.AvgPool2d(kernel_size=8, stride=8, padding=padding)

    def extract(pixels):
        return pool(torch.tensor(pixels).permute(0, 3, 1, 2).float()).permute(0, 2, 3, 1)

    extractor = FeatureExtractor(extract, Preprocessing((64, 64)), "fp32")
    images = [np.zeros((64, 64, 3), np.uint8)] * 6
    assert measure_cell_offset(extractor, images) == pytest.approx(expected, abs=0.13)
