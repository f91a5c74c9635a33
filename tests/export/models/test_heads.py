import pytest
import torch

from export.models.heads.l2 import L2Head
from export.models.heads.mxpool import MxpoolHead


def build_random_head(head_type):
    head = head_type(channel_count=12, prototype_count=9, class_count=3)
    for tensor in head.state_dict().values():
        tensor.normal_()
    head.scale.abs_()
    return head.requires_grad_(False)


def test_mxpool_is_positive_peak_minus_negative_peak():
    maps = torch.tensor([[[3.0, 1, -2], [-1, 2, -5]]])
    assert MxpoolHead(1, 3, 1).pool_maps(maps).tolist() == [[2, 2, -5]]


def test_l2_pooling_is_root_mean_square_and_attributes_by_square():
    maps = torch.tensor([[[6.0, 0], [8, 0], [0, 0], [0, 0]]])
    head = L2Head(1, 2, 1)
    assert head.pool_maps(maps).tolist() == [[5, 0]]
    torch.testing.assert_close(head.attribute_to_cells(maps)[0].T, torch.tensor([[1.8, 3.2, 0, 0], [0, 0, 0, 0]]))


@pytest.mark.parametrize("head_type", [L2Head, MxpoolHead])
def test_maps_sum_to_activations(head_type):
    outputs = build_random_head(head_type)(torch.randn(5, 12, 3, 4))
    torch.testing.assert_close(outputs["maps"].sum((2, 3)), outputs["prototypes"], atol=1e-3, rtol=1e-4)


def test_mxpool_map_is_gradient_times_cell_when_uncentered():
    head = build_random_head(MxpoolHead)
    head.centre.zero_()
    cells = torch.randn(1, 6, 12, requires_grad=True)
    maps = head.compute_maps(cells)
    (gradient,) = torch.autograd.grad(head.pool_maps(maps)[0, 4], cells)
    torch.testing.assert_close(head.attribute_to_cells(maps)[..., 4], (gradient * cells).sum(2), atol=1e-4, rtol=1e-4)


def test_projection_is_an_orthogonal_map_of_the_expansion():
    head = build_random_head(L2Head)
    projection = head.compute_projection()
    assert not torch.allclose(projection, head.expansion, atol=0.1)
    torch.testing.assert_close(projection.T @ projection, head.expansion.T @ head.expansion, atol=1e-4, rtol=0)


@pytest.mark.parametrize("head_type", [L2Head, MxpoolHead])
def test_replace_sheet_removes_unused_prototypes_and_keeps_the_logits(head_type):
    head = build_random_head(head_type)
    head.sheet.abs_()[:, :6] = 0
    features = torch.randn(2, 12, 3, 4)
    expected = head(features)["logits"]
    head.replace_sheet(head.sheet.data)
    assert (head.expansion.shape, head.generator.numel()) == ((3, 12), 0)
    torch.testing.assert_close(head(features)["logits"], expected, atol=1e-4, rtol=1e-4)
