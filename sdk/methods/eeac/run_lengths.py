"""COCO's uncompressed run-length encoding of masks.

Encoding and decoding operate on the runs, so the masks of a 48-megapixel image are never materialized one by one.
"""

import math

import numpy as np

from sdk.imaging.geometry import compute_cell_indices
from sdk.methods.eeac.concepts import ConceptMasks, check_concept_count
from sdk.methods.eeac.records import RunLengths
from sdk.preprocessing.view import View


def encode_run_lengths(masks: ConceptMasks, view: View) -> list[RunLengths]:
    """Encode `view.upsample(mask)` for each mask, without computing it.

    Args:
        masks: The masks, at any resolution, covering `view.region`.
        view: The geometry of the explained image.
    """
    width, height = view.size
    rows, columns = compute_cell_indices(masks.region_labels.shape, view.region, (0, 0, width, height), view.size)
    # A band is a range of image rows that map to the same mask row.
    band_starts = np.flatnonzero(np.diff(rows, prepend=-1))
    band_rows = rows[band_starts]
    encoded = []
    for index in range(len(masks)):
        band_values = np.pad(masks.get_mask(index), 1)[band_rows].T[columns].ravel()
        transitions = np.flatnonzero(np.diff(band_values, prepend=False))
        transition_columns, transition_bands = np.divmod(transitions, len(band_starts))
        run_starts = transition_columns * height + band_starts[transition_bands]
        counts = np.diff(run_starts, prepend=0, append=width * height)
        encoded.append(RunLengths(size=[height, width], counts=counts.tolist()))
    return encoded


def decode_run_lengths(masks: list[RunLengths], view: View) -> ConceptMasks:
    """Decode masks at the image's resolution, cropped to `view.region`.

    Raises:
        ValueError: If there are too many masks, or a mask does not cover the image exactly.
    """
    width, height = view.size
    check_concept_count(len(masks))
    for index, mask in enumerate(masks):
        if mask.size != [height, width] or sum(mask.counts) != width * height or min(mask.counts) < 0:
            raise ValueError(f"mask {index} does not fit the {width}×{height} image")

    # A segment is a range of pixels in which no mask changes its value.
    run_ends = [np.cumsum(mask.counts) for mask in masks]
    boundaries = np.unique(np.concatenate([[0], *run_ends]))
    membership = np.stack([np.searchsorted(ends, boundaries[:-1], "right") % 2 == 1 for ends in run_ends], 1)

    # Segments that belong to the same masks get the same label.
    packed = np.ascontiguousarray(np.packbits(membership, 1))
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    _, first_segments, segment_labels = np.unique(keys, return_index=True, return_inverse=True)
    label_dtype = np.min_scalar_type(len(first_segments))
    pixel_labels = np.repeat(segment_labels.astype(label_dtype), np.diff(boundaries)).reshape(width, height).T

    x0, y0, x1, y1 = (math.ceil(coordinate - 0.5) for coordinate in view.region)
    x0 = min(x0, width - 1)
    y0 = min(y0, height - 1)
    return ConceptMasks(pixel_labels[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)], membership[first_segments].T)
