import numpy as np
import pytest

from sdk.methods.eeac.segmentation.coverage import MAX_PARTITION_CONCEPTS, partition_image
from sdk.methods.eeac.segmentation.grid import generate_overlapping_masks
from sdk.methods.eeac.segmentation.salient_points import find_salient_points
from sdk.methods.eeac.segmentation.segmenter import MaskCandidate

ROWS, COLUMNS = np.indices((128, 128))


def create_prompter(*objects):
    """Return a fake `Prompter` that yields, for each point, the (mask, quality) pairs that contain it."""

    def prompt(points):
        cells = [tuple((point[::-1] * 128).astype(int)) for point in points]
        candidates = [
            MaskCandidate(mask, mask.mean(), quality, 1) for cell in cells for mask, quality in objects if mask[cell]
        ]
        return candidates or [MaskCandidate(ROWS < 0, 0, 0, 0)]

    return prompt


def compute_partition(prompt, points=()):
    return partition_image(prompt, np.reshape(points, (-1, 2)))


@pytest.mark.parametrize("objects", [[], [(ROWS >= 0, 0.99)]], ids=["no mask", "one mask"])
def test_partition_image_returns_one_concept_for_uniform_image(objects):
    assert not compute_partition(create_prompter(*objects)).any()


def test_partition_image_finds_small_object_between_grid_points():
    small = (abs(ROWS - 64) < 6) & (abs(COLUMNS - 64) < 6)
    labels = compute_partition(create_prompter((small, 0.9), (~small, 0.95)))
    assert np.array_equal(labels == labels[64, 64], small)


@pytest.mark.parametrize(("row", "column"), [(40, 23), (9, 50), (61, 61), (2, 30)])
@pytest.mark.parametrize("color", [(255, 255, 255), (0, 0, 0), (140, 80, 100)])
def test_find_salient_points_detects_small_object_but_not_noise_or_edge(row, column, color):
    pixels = np.random.default_rng(0).integers(100, 110, (64, 64, 3), np.uint8)
    pixels[:, :12] = 255, 0, 0
    assert not len(find_salient_points(pixels))
    pixels[max(0, row - 3) : row + 4, column - 3 : column + 4] = color
    assert abs(find_salient_points(pixels)[0] * 64 - 0.5 - (column, row)).max() <= 3


def test_partition_image_retains_salient_object_at_concept_limit():
    small = (abs(ROWS - 60) < 5) & (abs(COLUMNS - 60) < 5)
    cells = ROWS // 26 * 5 + COLUMNS // 26
    prompt = create_prompter((small, 0.7), *((cells == k, 0.95) for k in range(25)))
    assert (compute_partition(prompt) == compute_partition(prompt)[60, 60]).sum() > 2 * small.sum()
    labels = compute_partition(prompt, [(60 / 128, 60 / 128)])
    assert labels.max() + 1 == MAX_PARTITION_CONCEPTS
    assert np.array_equal(labels == labels[60, 60], (abs(ROWS - 60) < 6) & (abs(COLUMNS - 60) < 6))


def test_partition_image_splits_large_object_into_parts():
    dog = (abs(ROWS - 64) < 30) & (abs(COLUMNS - 64) < 40)
    head = dog & (COLUMNS < 45)
    labels = compute_partition(create_prompter((dog, 0.95), (head, 0.4), (~dog, 0.9)))
    assert labels.max() == 2
    assert np.array_equal(labels == labels[64, 30], head)


def test_generate_overlapping_masks_drops_duplicates_and_low_quality():
    whole = ROWS < 60
    near_duplicate = ROWS < 62
    part = ROWS < 20
    low_quality = ROWS > 90
    prompt = create_prompter((whole, 0.95), (near_duplicate, 0.9), (part, 0.92), (low_quality, 0.8))
    assert np.array_equal(list(generate_overlapping_masks(prompt, 9)), [whole, part])
