import numpy as np
from PIL import Image

from export.training.gallery import create_patch, select_distinct_images
from sdk.methods.side.maps import CellMap
from sdk.models.gallery import decode_patches, encode_patches


def select_images(activations, is_preferred=True, groups=None, embeddings=None):
    count = len(activations)
    groups = np.arange(count) if groups is None else np.array(groups)
    embeddings = np.eye(count) if embeddings is None else embeddings
    return select_distinct_images(np.float32(activations), np.array(is_preferred), groups, embeddings.__getitem__)


def test_select_distinct_images_skips_inactive_images():
    assert select_images([0, 2, -1, 3]) == [3, 1]
    assert select_images([0, 0]) == []


def test_select_distinct_images_prefers_classes_that_use_prototype():
    assert select_images([9, 1, 8, 2, 7, 0], [False, True, False, True, False, True]) == [3, 1, 0, 2]


def test_select_distinct_images_skips_groups_and_near_duplicates():
    assert select_images([9, 8, 7, 6, 5], groups=[0, 0, 0, 1, 1]) == [0, 3]
    assert select_images([9, 8, 7], embeddings=np.eye(2)[[0, 0, 1]]) == [0, 2]


def test_create_patch_frames_component_that_carries_most():
    values = np.zeros((10, 10), np.float32)
    values[1, 1] = 3
    values[6:8, 7] = 2
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[120:160, 210:240] = 255
    patch = create_patch(Image.fromarray(pixels), CellMap(values, (0, 0), (0, 0, 300, 200), (300, 200)), 5, 1)
    mask = patch.decode_mask()
    is_white = np.asarray(patch.image().convert("L").resize(mask.shape)) > 127
    assert 0.05 < mask.mean() < 0.5
    assert (mask & is_white).sum() / (mask | is_white).sum() > 0.85
    assert decode_patches(encode_patches([patch])) == [patch]


def test_decode_patches_accepts_gallery_without_masks():
    cell_map = CellMap(np.ones((2, 2), np.float32), (0, 0), (0, 0, 8, 8), (8, 8))
    arrays = encode_patches([create_patch(Image.new("RGB", (8, 8)), cell_map, 0, 0)])
    del arrays["gallery.mask"]
    [patch] = decode_patches(arrays)
    assert patch.decode_mask() is None
    assert encode_patches([patch]).keys() == arrays.keys()
