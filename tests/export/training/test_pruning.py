import numpy as np
import torch

from export.models.heads.l2 import L2Head
from export.training.activations import compute_activations
from export.training.feature_cache import FeatureCache
from export.training.pruning import prune_head


def test_prune_head_merges_duplicates_and_drops_background_prototypes(tmp_path):
    """Cell 0 shows the class's pattern (channel 0 or 1), and cell 1 a background (channel 2) that all images have."""
    classes = np.arange(20) % 2
    cache = FeatureCache(tmp_path / "features", 2, 3, classes)
    cache.append(torch.eye(3)[np.stack([classes, np.full(20, 2)], 1)])
    head = L2Head(3, 4, 2).requires_grad_(False)
    head.scale.fill_(1)
    head.expansion.copy_(torch.tensor([[1, 0, 0], [2, 0, 0], [0, 1, 0], [0, 0, 1]]))
    head.sheet.copy_(torch.tensor([[1, 1, 0, 5], [0, 0, 1, 5]]))
    prune_head(head, cache, np.arange(20), budget=4)
    assert head.expansion.tolist() == [[2, 0, 0], [0, 1, 0]]
    logits = head.compute_logits(compute_activations(head, cache, np.arange(2)))
    torch.testing.assert_close(logits, torch.tensor([[3, 0], [0, 1]]) * 0.5**0.5, atol=0.02, rtol=0)


def test_prune_head_drops_scattered_prototypes_and_keeps_single_cell_marks(tmp_path):
    """Class 0 shows a part (channel 0), a mark in one cell (channel 1) and isolated cells (channel 2)."""
    channels_by_class = [[0] * 6 + [4, 1] + [4, 2] * 6, [3] * 6 + [4] * 14]
    classes = np.arange(20) % 2
    cache = FeatureCache(tmp_path / "features", 20, 5, classes)
    cache.append(torch.eye(5)[torch.tensor(channels_by_class)[classes]])
    head = L2Head(5, 4, 2).requires_grad_(False)
    head.scale.fill_(1)
    head.expansion.copy_(torch.eye(5)[:4])
    head.sheet.copy_(torch.tensor([[2, 1, 1, 0], [0, 0, 0, 1]]))
    prune_head(head, cache, np.arange(20), budget=4)
    assert head.expansion.argmax(1).tolist() == [0, 1, 3]
