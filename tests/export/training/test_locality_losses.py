import pytest
import torch

from export.models.heads.l2 import L2Head
from export.training.locality_losses import compute_area_loss, compute_occlusion_loss, compute_overlap_loss

HEAD = L2Head(1, 1, 1)
WEIGHTS = torch.ones(1, 2)


def build_maps(*cell_ranges):
    maps = torch.zeros(1, 100, len(cell_ranges))
    for prototype, (start, stop) in enumerate(cell_ranges):
        maps[0, start:stop, prototype] = 10
    return maps


def test_area_loss_is_the_area_past_a_tenth():
    assert compute_area_loss(HEAD, build_maps((0, 10), (50, 55)), WEIGHTS) == pytest.approx(0, abs=1e-6)
    assert compute_area_loss(HEAD, build_maps((0, 40), (50, 90)), WEIGHTS) == pytest.approx(0.3)


def test_overlap_loss_is_the_cosine_of_used_prototypes():
    maps = build_maps((0, 10), (5, 15))
    assert compute_overlap_loss(maps, WEIGHTS) == pytest.approx(0.5)
    assert compute_overlap_loss(maps, torch.tensor([[1.0, 0]])) == 0


def test_occlusion_loss_is_zero_only_if_exactly_the_hidden_response_vanishes():
    maps = build_maps((0, 10), (50, 60))
    is_visible = (torch.arange(100) >= 10)[None]
    loss, visible_fraction = compute_occlusion_loss(HEAD, maps, build_maps((0, 0), (50, 60)), is_visible, WEIGHTS)
    assert (loss, visible_fraction) == (0, 0.5)
    for occluded_maps in (maps, torch.zeros_like(maps), build_maps((10, 20), (50, 60))):
        assert compute_occlusion_loss(HEAD, maps, occluded_maps, is_visible, WEIGHTS)[0] == pytest.approx(1)
