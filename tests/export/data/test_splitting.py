import numpy as np
import pytest

from export.data.labeled_images import LabeledImages
from export.data.splitting import split_validation


def create_images(classes, **fields):
    labels = tuple(map(str, range(max(classes) + 1)))
    return LabeledImages(labels, classes, str, np.zeros(len(classes), bool), np.ones(len(classes), bool), **fields)


@pytest.mark.parametrize(("track_count", "expected_count"), [(40, 40), (140, 100), (1000, 500)])
def test_split_validation_keeps_near_duplicates_together(track_count, expected_count):
    rng = np.random.default_rng(0)
    tracks = rng.permutation(np.arange(track_count).repeat(5))
    embeddings = rng.normal(size=(track_count, 128))[tracks] + rng.normal(0, 0.01, (len(tracks), 128))
    images = split_validation(create_images(tracks % 2), embeddings.astype(np.float32), 0)
    assert len(set(tracks[images.train_indices]) & set(tracks[images.validation_indices])) <= track_count // 200
    assert len(images.validation_indices) == pytest.approx(expected_count, rel=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_split_validation_holds_out_one_group_of_each_class_that_has_two(seed):
    groups = np.repeat([0, 1, 2, 3, 4], [30, 10, 8, 8, 6])
    images = create_images(np.array([0, 0, 1, 1, 2])[groups], groups=groups, has_explicit_groups=True)
    images = split_validation(images, np.zeros((len(groups), 4), np.float32), seed)
    assert np.bincount(images.classes[images.validation_indices], minlength=3).tolist() == [10, 8, 0]
