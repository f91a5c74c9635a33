import colorsys

import pytest
import torch

from export.training.finetuning.augmentation import augment_batch
from export.training.finetuning.cell_classifier import compute_loss


@pytest.mark.parametrize("mirror", [False, True])
def test_augment_batch_mirrors_only_on_request(mirror):
    pixels = torch.zeros(200, 24, 32, 3, dtype=torch.uint8)
    pixels[:, :, :16] = 200
    augmented, is_hidden = augment_batch(pixels, torch.Generator().manual_seed(0), mirror)
    visible = augmented[~is_hidden.flatten(1).any(1)]
    is_mirrored = visible[:, :, :16].mean((1, 2, 3)) < visible[:, :, 16:].mean((1, 2, 3))
    assert is_mirrored.float().mean() == (pytest.approx(0.5, abs=0.15) if mirror else 0)


def test_augment_batch_preserves_hue_and_paints_hidden_pixels_flat():
    color = (90, 60, 40)
    pixels = torch.tensor(color, dtype=torch.uint8).expand(100, 24, 32, 3)
    augmented, is_hidden = augment_batch(pixels, torch.Generator().manual_seed(0))
    assert 10 < is_hidden.flatten(1).any(1).sum() < 50
    for image, mask in zip(augmented, is_hidden[:, 0], strict=True):
        hue = colorsys.rgb_to_hsv(*image[~mask].mean(0).tolist())[0]
        assert hue == pytest.approx(colorsys.rgb_to_hsv(*color)[0], abs=1e-4)
        assert len(image[mask].unique()) <= 1


def test_compute_loss_penalizes_evidence_only_in_hidden_cells():
    is_hidden = torch.zeros(1, 1, 8, 8, dtype=torch.bool)
    is_hidden[..., :4] = True
    in_hidden_cell = torch.zeros(1, 2, 2, 3)
    in_hidden_cell[0, 0, 0, 1] = 4
    in_visible_cell = in_hidden_cell.flip(2)
    classes = torch.tensor([1])
    assert compute_loss(in_hidden_cell, classes, is_hidden) > compute_loss(in_visible_cell, classes, is_hidden) + 0.1
    is_hidden[:] = False
    torch.testing.assert_close(
        *(compute_loss(logits, classes, is_hidden) for logits in (in_hidden_cell, in_visible_cell))
    )
