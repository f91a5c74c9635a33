import itertools

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from sdk.methods.side.figure import assign_colors, get_prototype_color
from sdk.rendering.figure import format_estimate
from sdk.rendering.regions import PALETTE, Region, draw_region, position_badges
from sdk.rendering.text import BADGE_RADIUS


def draw_on_gray(region, size, strength=1):
    canvas = Image.new("RGB", size, (128, 128, 128))
    draw_region(canvas, region, (255, 0, 0), strength)
    pixels = np.asarray(canvas).astype(int)
    return pixels[..., 0] - pixels[..., 1]


@pytest.mark.parametrize("seed", range(5))
def test_draw_region_colors_true_mask(seed):
    cells = np.random.default_rng(seed).random((7, 7)) < 0.3
    region = Region.from_mask(cells, (0, 0, 420, 280))
    expected = np.kron(cells, np.ones((40, 60), bool))
    np.testing.assert_array_equal(region.create_mask((420, 280)), expected)
    is_colored = draw_on_gray(region, (420, 280)) > 20
    assert (is_colored & expected).sum() / (is_colored | expected).sum() > 0.9
    assert is_colored[ndimage.binary_erosion(expected, iterations=8)].all()
    assert not is_colored[~ndimage.binary_dilation(expected, iterations=8)].any()


def test_draw_region_draws_weak_evidence_fainter():
    region = Region.from_box((10, 10, 90, 90))
    assert 0 < draw_on_gray(region, (100, 100), 0.1).sum() < draw_on_gray(region, (100, 100)).sum() / 2


@pytest.mark.parametrize("seed", range(10))
def test_trace_polygons_encloses_area_of_cells(seed):
    cells = np.random.default_rng(seed).random((9, 12)) < 0.6
    area = 0
    for polygon in Region.from_mask(cells, (0, 0, 24, 27)).trace_polygons():
        xs, ys = np.transpose(polygon)
        assert ((xs == np.roll(xs, 1)) != (ys == np.roll(ys, 1))).all()
        area += (xs @ np.roll(ys, -1) - ys @ np.roll(xs, -1)) / 2
    assert area == pytest.approx(6 * cells.sum())


@pytest.mark.parametrize("seed", range(20))
def test_position_badges_avoids_small_regions_and_other_badges(seed):
    rng = np.random.default_rng(seed)
    corners = 24 * (rng.integers(0, 3, (6, 2)) + rng.choice([0, 6, 13], 2))
    boxes = [(x, y, x + 24, y + 24) for x, y in corners.tolist()]
    centers = [center for center, _ in position_badges(list(map(Region.from_box, boxes)), boxes, (384, 384))]
    for first, second in itertools.combinations(np.array(centers), 2):
        assert np.linalg.norm(first - second) >= 2 * BADGE_RADIUS
    for center, box in itertools.product(np.array(centers), boxes):
        assert np.linalg.norm(center - center.clip(box[:2], box[2:])) >= BADGE_RADIUS - 1


def test_assign_colors_resolves_collisions():
    prototypes = [3, 3 + len(PALETTE), 0, 3, 3 + 2 * len(PALETTE)]
    colors = assign_colors(prototypes)
    assert len(set(colors.values())) == 4
    assert (colors[3], colors[0]) == (get_prototype_color(3), get_prototype_color(0))


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [(-0.01, 0.02, "0.0"), (-0.01, 0.3, "0.0 ± 0.3"), (10.62, None, "+10.6"), (-1.26, 0.5, "-1.3 ± 0.5")],
)
def test_format_estimate_omits_signed_zero_and_zero_error(value, error, expected):
    assert format_estimate(value, error, 1) == expected
