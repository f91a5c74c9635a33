"""A partition of an image into concepts, from prompts that are driven by coverage.

1. Prompt with a 4 × 4 grid, then with rounds of points that lie deepest inside the area that no mask covers yet.
   Masks are accepted greedily by quality = predicted IoU × stability.
2. Split large objects into the parts that SAM proposes, since "the dog: 0.99" explains little.
3. Cut small salient objects out of the concepts that contain them.
4. Remove small components, and assign each unlabeled pixel to the nearest concept.

Label 0 means "unlabeled" until the last step. An area is a fraction of the image, unless its name says otherwise.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from sdk.methods.eeac.segmentation.segmenter import POINTS_PER_CALL, MaskCandidate, Prompter

LabelMap = NDArray[np.intp]

MAX_PARTITION_CONCEPTS = 24
_MIN_CONCEPT_AREA = 0.004

# Step 1: covering the image.
_INITIAL_POINTS_PER_EDGE = 4
_MAX_COVERAGE_ROUNDS = 3
_MIN_POINT_DEPTH = 0.02  # from the boundary of the uncovered area, as a fraction of the edge length
_MIN_MASK_QUALITY = 0.3
_MAX_FOREGROUND_AREA = 0.5  # a larger mask is background
_MIN_BACKGROUND_QUALITY = 0.7
_MIN_UNCOVERED_FRACTION = 0.5  # of a mask, for it to be accepted
_MIN_GAP_AREA = 0.015  # an uncovered component of this area becomes a concept
_EDGE_LENGTH_PER_OPENING_ITERATION = 64  # pixels; the opening removes the thin seams between masks

# Step 2: selecting objects, and prompting inside them.
_MAX_SPLIT_PASSES = 2
_OBJECTS_PER_PASS = 2
_MIN_OBJECT_AREA = 0.04
_BORDER_PENALTY = 0.7  # priority = area − penalty × the fraction of the image's border that the object occupies
_MIN_OBJECT_PRIORITY = 0.03
_SUFFICIENT_CONCEPT_COUNT = 16  # with fewer, a second pass splits further objects
_CLOSE_UP_AREA = 0.4  # a larger object is a close-up
_MIN_RELATIVE_DEPTH = 0.3  # of a point, as a fraction of the object's maximum depth
_MIN_CLOSE_UP_RELATIVE_DEPTH = 0.55  # a close-up has its details, such as eyes and a nose, towards the center

# Step 2: accepting parts. SAM is less confident about parts than about whole objects, but its low-quality parts of a
# road or a hillside are arbitrary. With quality thresholds of 0.12, 0.25 and 0.45 there was one more concept per
# image, and a shift of 2% lost 25% of the value instead of 15%.
_MIN_INTERIOR_PART_QUALITY = 0.25
_MIN_CLOSE_UP_PART_QUALITY = 0.35
_MIN_BORDER_PART_QUALITY = 0.5
_MAX_INTERIOR_BORDER_FRACTION = 0.12  # an object that occupies less of the image's border is interior
_MIN_PART_CONTAINMENT = 0.75  # the fraction of a mask that lies in the object's remainder
_MIN_PART_FRACTION = 0.04  # of the object, unless the part has _SUFFICIENT_PART_AREA
_SUFFICIENT_PART_AREA = 0.005
_MAX_PART_FRACTION = 0.6  # of the object
_MIN_REMAINDER_FRACTION = 0.1  # of the object
_MAX_PARTS_PER_OBJECT = 7

# Step 3: salient objects.
_MIN_SALIENT_QUALITY = 0.6
_MAX_SALIENT_AREA = 0.04
_MAX_SALIENT_OVERLAP = 0.1  # the fraction of a mask that lies in earlier salient objects
_SALIENT_DILATION_SIZE = 3  # pixels; the mask is coarse, and a fringe that stays visible still shows the object

# Step 4: connected components.
_MIN_COMPONENT_AREA = 0.001
_MIN_COMPONENT_FRACTION = 0.04  # of the concept's largest component
_MIN_SEPARATE_COMPONENT_AREA = 1.5 * _MIN_CONCEPT_AREA  # a component of this area becomes its own concept


def generate_grid_points(points_per_edge: int) -> NDArray[np.float64]:
    """Return the cell centers of a square grid, [points_per_edge², 2] in (0, 1)."""
    return (np.indices((points_per_edge, points_per_edge)).reshape(2, -1).T + 0.5) / points_per_edge


def partition_image(prompt: Prompter, salient_points: NDArray) -> LabelMap:
    """Partition an image into at most `MAX_PARTITION_CONCEPTS` concepts.

    Args:
        prompt: Returns the image's mask candidates at given points.
        salient_points: [point_count, 2], x and y in [0, 1], on small objects that should be concepts.

    Returns:
        A label map at the resolution of the masks, with consecutive labels from 0.
    """
    labels, candidates, prompted_points = _cover_image(prompt)
    labels = _label_gaps(labels)
    _split_objects(labels, prompt, candidates, prompted_points)
    salient_labels = _label_salient_objects(labels, prompt(salient_points))
    _separate_components(labels)
    return _finalize_partition(labels, salient_labels)


def _cover_image(prompt: Prompter) -> tuple[LabelMap, list[MaskCandidate], NDArray]:
    """Return the label map of step 1, all candidates, and all points that were prompted."""
    prompted_points = generate_grid_points(_INITIAL_POINTS_PER_EDGE)
    candidates = prompt(prompted_points)
    labels = _label_greedily(candidates)
    for _ in range(_MAX_COVERAGE_ROUNDS):
        points = _find_deepest_points(labels == 0, prompted_points)
        if not len(points):
            break
        prompted_points = np.concatenate([prompted_points, points])
        candidates += prompt(points)
        labels = _label_greedily(candidates)
    return labels, candidates, prompted_points


def _rank_candidates(candidates: list[MaskCandidate], min_quality: float) -> list[MaskCandidate]:
    """Return the candidates of sufficient area and quality, the highest quality first."""
    eligible = [
        candidate for candidate in candidates if candidate.area >= _MIN_CONCEPT_AREA and candidate.quality > min_quality
    ]
    return sorted(eligible, key=lambda candidate: -candidate.quality)


def _label_greedily(candidates: list[MaskCandidate]) -> LabelMap:
    """Give each accepted mask the pixels that no earlier mask covers."""
    ranked = _rank_candidates(candidates, _MIN_MASK_QUALITY)
    foregrounds = [candidate for candidate in ranked if candidate.area <= _MAX_FOREGROUND_AREA]
    backgrounds = [
        candidate
        for candidate in ranked
        if _MAX_FOREGROUND_AREA < candidate.area < 1 - _MIN_CONCEPT_AREA and candidate.quality > _MIN_BACKGROUND_QUALITY
    ]
    labels = np.zeros(candidates[0].mask.shape, np.intp)
    uncovered = labels == 0
    label_count = 0
    # A background gets only what the smaller masks leave. The holes in it are where the next round prompts.
    for candidate in foregrounds + backgrounds:
        new_pixels = candidate.mask & uncovered
        if _compute_area(new_pixels) >= max(_MIN_CONCEPT_AREA, _MIN_UNCOVERED_FRACTION * candidate.area):
            label_count += 1
            labels[new_pixels] = label_count
            uncovered &= ~new_pixels
    return labels


def _compute_area(mask: NDArray[np.bool_]) -> float:
    return float(np.count_nonzero(mask) / mask.size)


def _compute_depth(mask: NDArray[np.bool_]) -> NDArray:
    """Return each pixel's distance to the boundary of `mask`, which includes the image's border."""
    return ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]


def _get_border_pixels(values: NDArray) -> NDArray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def _find_deepest_points(uncovered: NDArray[np.bool_], prompted_points: NDArray) -> NDArray:
    """Return one round of points, each farthest from the boundary and from earlier points. Modifies `uncovered`."""
    edge_length = len(uncovered)
    prompted_columns, prompted_rows = (prompted_points * edge_length).astype(int).T
    uncovered[prompted_rows, prompted_columns] = False
    depth = _compute_depth(uncovered)
    rows, columns = np.ogrid[: uncovered.shape[0], : uncovered.shape[1]]
    points = []
    for _ in range(POINTS_PER_CALL):
        row, column = np.unravel_index(depth.argmax(), depth.shape)
        if depth[row, column] <= _MIN_POINT_DEPTH * edge_length:
            break
        points.append((column + 0.5, row + 0.5))
        depth = np.minimum(depth, np.sqrt((rows - row) ** 2 + (columns - column) ** 2))
    return np.reshape(points, (-1, 2)) / edge_length


def _label_gaps(labels: LabelMap) -> LabelMap:
    """Label each large uncovered component: it is an object that SAM could not outline, not part of a neighbor."""
    iterations = max(1, len(labels) // _EDGE_LENGTH_PER_OPENING_ITERATION)
    gaps, _ = ndimage.label(ndimage.binary_opening(labels == 0, iterations=iterations))
    is_large = np.bincount(gaps.ravel()) >= _MIN_GAP_AREA * labels.size
    return np.where(is_large[gaps] & (gaps > 0), labels.max() + gaps, labels)


def _split_objects(
    labels: LabelMap, prompt: Prompter, candidates: list[MaskCandidate], prompted_points: NDArray
) -> None:
    """Prompt inside the main objects, and label their parts in place."""
    attempted_labels: list[int] = []
    for _ in range(_MAX_SPLIT_PASSES):
        object_labels = _select_objects(labels, attempted_labels)
        if not object_labels:
            return
        attempted_labels += object_labels
        point_count = POINTS_PER_CALL // len(object_labels)
        points = np.concatenate(
            [_sample_interior_points(labels == label, point_count, prompted_points) for label in object_labels]
        )
        prompted_points = np.concatenate([prompted_points, points])
        candidates = candidates + prompt(points)
        for label in object_labels:
            _label_parts(labels, label, candidates)
        # The second pass is for simple images, where the parts of the main objects are all there is to distinguish.
        if len(np.unique(labels)) >= _SUFFICIENT_CONCEPT_COUNT:
            return


def _select_objects(labels: LabelMap, attempted_labels: list[int]) -> list[int]:
    """Return the labels of large concepts that lie mostly away from the image's border. Only close-ups repeat."""
    areas = np.bincount(labels.ravel()) / labels.size
    border = _get_border_pixels(labels)
    priorities = areas - _BORDER_PENALTY * np.bincount(border, minlength=len(areas)) / len(border)
    finished_labels = [label for label in attempted_labels if areas[label] <= _CLOSE_UP_AREA]
    priorities[[0, *finished_labels]] = 0
    best_labels = np.argsort(-priorities)[:_OBJECTS_PER_PASS].tolist()
    return [
        label for label in best_labels if areas[label] >= _MIN_OBJECT_AREA and priorities[label] > _MIN_OBJECT_PRIORITY
    ]


def _sample_interior_points(mask: NDArray[np.bool_], point_count: int, prompted_points: NDArray) -> NDArray:
    """Sample points deep inside `mask` by farthest-point sampling. A point on a head or a leg yields that part."""
    edge_length = len(mask)
    depth = _compute_depth(mask)
    min_relative_depth = _MIN_CLOSE_UP_RELATIVE_DEPTH if mask.mean() > _CLOSE_UP_AREA else _MIN_RELATIVE_DEPTH
    interior = np.argwhere(depth >= min_relative_depth * depth.max())
    squared_distances = np.square(interior[:, None] - prompted_points[:, ::-1] * edge_length).sum(2).min(1)
    points = []
    for _ in range(point_count):
        point = interior[squared_distances.argmax()]
        points.append(point)
        squared_distances = np.minimum(squared_distances, np.square(interior - point).sum(1))
    return (np.array(points)[:, ::-1] + 0.5) / edge_length


def _get_min_part_quality(object_mask: NDArray[np.bool_]) -> float:
    if _get_border_pixels(object_mask).mean() < _MAX_INTERIOR_BORDER_FRACTION:
        return _MIN_INTERIOR_PART_QUALITY
    if _compute_area(object_mask) > _CLOSE_UP_AREA:
        return _MIN_CLOSE_UP_PART_QUALITY
    return _MIN_BORDER_PART_QUALITY


def _label_parts(labels: LabelMap, object_label: int, candidates: list[MaskCandidate]) -> None:
    """Give new labels, in place, to the candidates that are parts of one object."""
    remainder = labels == object_label
    object_area = _compute_area(remainder)
    min_part_area = max(min(_MIN_PART_FRACTION * object_area, _SUFFICIENT_PART_AREA), _MIN_CONCEPT_AREA)
    part_count = 0
    for candidate in _rank_candidates(candidates, _get_min_part_quality(remainder)):
        part = candidate.mask & remainder
        part_area = _compute_area(part)
        if (
            part_area >= _MIN_PART_CONTAINMENT * candidate.area
            and min_part_area <= part_area <= _MAX_PART_FRACTION * object_area
            and _compute_area(remainder) - part_area >= _MIN_REMAINDER_FRACTION * object_area
        ):
            labels[part] = labels.max() + 1
            remainder &= ~part
            part_count += 1
            if part_count == _MAX_PARTS_PER_OBJECT:
                return


def _label_salient_objects(labels: LabelMap, candidates: list[MaskCandidate]) -> list[int]:
    """Give new labels, in place, to the small candidates of high quality, and return those labels."""
    first_label = labels.max() + 1
    for candidate in _rank_candidates(candidates, _MIN_SALIENT_QUALITY):
        if candidate.area < _MAX_SALIENT_AREA and np.mean(labels[candidate.mask] >= first_label) < _MAX_SALIENT_OVERLAP:
            dilated = ndimage.maximum_filter(candidate.mask, _SALIENT_DILATION_SIZE)
            labels[dilated & (labels < first_label)] = max(first_label, labels.max() + 1)
    return list(range(first_label, labels.max() + 1))


def _separate_components(labels: LabelMap) -> None:
    """In place, unlabel each concept's small connected components, and give its large ones their own labels."""
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is None:
            continue
        window = labels[box]
        components, _ = ndimage.label(window == label)
        pixel_counts = np.bincount(components.ravel())
        min_pixel_count = max(_MIN_COMPONENT_AREA * labels.size, _MIN_COMPONENT_FRACTION * pixel_counts[1:].max())
        window[(components > 0) & (pixel_counts[components] < min_pixel_count)] = 0
        # Disconnected components, such as two legs or the grass on either side of them, are separate objects.
        largest_first = np.argsort(-pixel_counts[1:], kind="stable") + 1
        for component in largest_first[1:]:
            is_large = pixel_counts[component] >= _MIN_SEPARATE_COMPONENT_AREA * labels.size
            if is_large and len(np.unique(labels)) <= MAX_PARTITION_CONCEPTS:
                window[components == component] = labels.max() + 1


def _finalize_partition(labels: LabelMap, salient_labels: list[int]) -> LabelMap:
    """Retain the salient and the largest concepts, assign all other pixels to the nearest, and renumber from 0."""
    pixel_counts = np.bincount(labels.ravel())
    pixel_counts[0] = 0
    large_labels = np.flatnonzero(pixel_counts >= _MIN_CONCEPT_AREA * labels.size)
    ranked_labels = sorted(large_labels, key=lambda label: (label not in salient_labels, -pixel_counts[label]))
    unassigned = ~np.isin(labels, ranked_labels[:MAX_PARTITION_CONCEPTS])
    labels[unassigned] = 0
    cannot_grow = unassigned | np.isin(labels, salient_labels)  # salient objects keep their outlines
    if not cannot_grow.all():
        nearest = ndimage.distance_transform_edt(cannot_grow, return_distances=False, return_indices=True)
        labels[unassigned] = labels[tuple(nearest)][unassigned]
    return np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
