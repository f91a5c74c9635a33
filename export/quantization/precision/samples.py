"""The images that a precision is calibrated and checked on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from export.data.sampling import subsample_indices
from sdk.errors import DatasetError
from sdk.imaging.decoding import ImageLike
from sdk.imaging.directories import filter_readable_images
from sdk.imaging.labeled_files import read_calibration_files

CALIBRATION_IMAGE_COUNT = 48
MAX_CHECK_IMAGE_COUNT = 200
_MIN_IMAGE_COUNT = 16


@dataclass(frozen=True)
class CalibrationSamples:
    """Two disjoint sets of images.

    Attributes:
        calibration: The images that tensor ranges are measured on.
        held_out: The images that the converted model is compared with fp32 on.
        truth: The label of each held-out image, or None if the labels are unknown.
    """

    calibration: Sequence[ImageLike]
    held_out: Sequence[ImageLike]
    truth: Sequence[str] | None = None

    @classmethod
    def from_directory(cls, directory: Path, labels: Sequence[str]) -> "CalibrationSamples":
        """Select evenly spaced images from a directory or a manifest.

        Args:
            directory: A directory of images, which is searched recursively, or a manifest.
            labels: The model's labels. `truth` is set if every held-out image has exactly one of them.

        Raises:
            DatasetError: `directory` has too few readable images.
        """
        labels_by_path = {file.path: file.labels for file in read_calibration_files(directory)}
        all_paths = list(labels_by_path)
        indices = subsample_indices(np.arange(len(all_paths)), CALIBRATION_IMAGE_COUNT + MAX_CHECK_IMAGE_COUNT)
        paths = filter_readable_images(all_paths[index] for index in indices)
        if len(paths) < _MIN_IMAGE_COUNT:
            raise DatasetError(f"Calibration needs {_MIN_IMAGE_COUNT} images or more; {directory} has {len(paths)}.")
        calibration_count = min(CALIBRATION_IMAGE_COUNT, len(paths) // 2)
        calibration_indices = set(subsample_indices(np.arange(len(paths)), calibration_count).tolist())
        calibration = [path for index, path in enumerate(paths) if index in calibration_indices]
        held_out = [path for index, path in enumerate(paths) if index not in calibration_indices]
        truth = [labels_by_path[path][0] for path in held_out if len(labels_by_path[path]) == 1]
        is_labeled = len(truth) == len(held_out) and set(truth) <= set(labels)
        return cls(calibration, held_out, truth if is_labeled else None)
