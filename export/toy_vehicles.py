"""A synthetic data set of vehicles whose classes are defined by four parts, with a mask for each part.

The chassis, the background and the clutter are independent of the class, so an explanation can be checked against
ground truth. Any part, and the clutter, can be omitted without changing the rest of the scene.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

PARTS = ("wheels", "cab", "load", "lights")
CLASSES = {
    "log truck": ("spoked", "square", "logs", "beacon"),
    "tanker": ("spoked", "round", "tank", "bar"),
    "delivery van": ("small", "round", "crates", "beacon"),
    "gravel truck": ("small", "wedge", "heap", "bar"),
    "forest crawler": ("tracks", "wedge", "logs", "lamp"),
    "snow tanker": ("tracks", "square", "tank", "lamp"),
    "quarry crawler": ("tracks", "round", "heap", "beacon"),
    "market truck": ("spoked", "wedge", "crates", "lamp"),
}
"""For each label, the variant of each of `PARTS`."""

_MASK_IDS = {name: index for index, name in enumerate((*PARTS, "clutter"), start=1)}
_OVERSAMPLING = 2  # ImageDraw does not antialias
_CLUTTER_SHAPE_COUNT = 7
_VEHICLE_WIDTH = 100
_VEHICLE_HEIGHT = 72

_Shape = tuple[str, tuple[float, ...], str]
"""The name of an ImageDraw method, alternating x and y coordinates in vehicle units, and a color."""


def _build_circle(x: float, y: float, radius: float, color: str) -> _Shape:
    return "ellipse", (x - radius, y - radius, x + radius, y + radius), color


def _build_wheel(x: float, radius: float, hub_color: str) -> list[_Shape]:
    return [_build_circle(x, 60, radius, "#1c1c1c"), _build_circle(x, 60, radius * 0.6, hub_color)]


def _build_log(x: float, y: float) -> list[_Shape]:
    return [_build_circle(x, y, radius, color) for radius, color in ((7, "#5a3214"), (5, "#d9a860"), (2, "#8a5a28"))]


def _build_crate(x: float, y: float) -> list[_Shape]:
    return [
        ("rectangle", (x, y, x + 14, y + 14), "#7a1f8f"),
        ("polygon", (x + 7, y + 1, x + 13, y + 7, x + 7, y + 13, x + 1, y + 7), "#f2d4ff"),
    ]


def _build_spokes(x: float) -> list[_Shape]:
    return [("rectangle", box, "#1c1c1c") for box in ((x - 1, 52, x + 1, 68), (x - 8, 59, x + 8, 61))]


_SHAPES_BY_VARIANT: dict[str, list[_Shape]] = {
    "spoked": [shape for x in (20, 80) for shape in _build_wheel(x, 12, "#f0f0f0") + _build_spokes(x)],
    "small": [shape for x in (14, 30, 70, 86) for shape in _build_wheel(x, 7, "#e03030")],
    "tracks": [
        ("polygon", (6, 54, 94, 54, 86, 68, 14, 68), "#30302a"),
        *(("ellipse", (x, 57, x + 8, 65), "#d8c030") for x in range(16, 80, 12)),
    ],
    "square": [("rectangle", (70, 16, 98, 44), "#1f4fd0"), ("rectangle", (80, 20, 95, 31), "#d8f0ff")],
    "round": [("ellipse", (68, 16, 100, 46), "#f0b010"), ("ellipse", (82, 22, 94, 34), "#203040")],
    "wedge": [
        ("polygon", (68, 44, 68, 16, 82, 16, 100, 44), "#109048"),
        ("polygon", (73, 32, 73, 20, 80, 20, 88, 32), "#fffbe0"),
    ],
    "logs": [shape for x, y in ((12, 37), (26, 37), (40, 37), (19, 25), (33, 25)) for shape in _build_log(x, y)],
    "tank": [
        ("ellipse", (2, 18, 52, 45), "#c8d0d8"),
        *(("rectangle", (x, 20, x + 3, 43), "#e05010") for x in (16, 35)),
    ],
    "crates": [shape for x, y in ((4, 30), (19, 30), (34, 30), (12, 15)) for shape in _build_crate(x, y)],
    "heap": [
        ("polygon", (2, 44, 27, 16, 52, 44), "#505058"),
        *(("ellipse", (x, y, x + 4, y + 4), "#e8e8e8") for x, y in ((14, 37), (25, 25), (24, 36), (34, 35))),
    ],
    "beacon": [("rectangle", (75, 10, 79, 16), "#303030"), ("ellipse", (71, 1, 83, 13), "#ff1020")],
    "bar": [
        ("rectangle", (x, 9, x + 6, 16), color) for x, color in ((68, "#00d0ff"), (74, "#ffffff"), (80, "#00d0ff"))
    ],
    "lamp": [("polygon", (76, 16, 68, 2, 84, 2), "#fff200"), ("rectangle", (68, 0, 84, 3), "#101010")],
}


@dataclass(frozen=True)
class Vehicle:
    """A generated image with its ground truth.

    Attributes:
        image: The RGB image.
        label: The class name.
        masks: bool [height, width], the visible pixels of each of `PARTS` and of "clutter".
    """

    image: Image.Image
    label: str
    masks: dict[str, NDArray[np.bool_]]


def draw(label: str, seed: int, size: int = 224, without: Collection[str] = ()) -> Vehicle:
    """Draw one vehicle on a random background.

    Args:
        label: A key of `CLASSES`.
        seed: Determines the background, the clutter and the vehicle's pose, independently of `without`.
        size: The height and width of the image, in pixels.
        without: The elements to omit: any of `PARTS`, or "clutter".

    Returns:
        The image, with a mask for each part.
    """
    rng = np.random.default_rng(seed)
    edge_length = size * _OVERSAMPLING
    background = Image.fromarray(rng.integers(70, 220, (3, 3, 3), np.uint8))
    image = background.resize((edge_length, edge_length), Image.Resampling.BICUBIC)
    mask_image = Image.new("L", image.size)

    def draw_shape(element: str, method: str, points: NDArray, color: str | tuple[int, ...]) -> None:
        if element in without:
            return
        if method != "polygon":
            points = np.sort(points, axis=0)  # ImageDraw requires a box's top-left corner first
        coordinates = points.ravel().tolist()
        getattr(ImageDraw.Draw(image), method)(coordinates, fill=color)
        getattr(ImageDraw.Draw(mask_image), method)(coordinates, fill=_MASK_IDS.get(element, 0))

    for method in rng.choice(["ellipse", "rectangle", "polygon"], _CLUTTER_SHAPE_COUNT):
        point_count = 3 if method == "polygon" else 2
        points = edge_length * (rng.random(2) + rng.uniform(-0.08, 0.08, (point_count, 2)))
        draw_shape("clutter", method, points, tuple(rng.integers(30, 240, 3).tolist()))

    scale = edge_length * rng.uniform(0.55, 0.8) / _VEHICLE_WIDTH
    origin = rng.random(2) * (edge_length - scale * np.array([_VEHICLE_WIDTH, _VEHICLE_HEIGHT]))
    is_mirrored = rng.random() < 0.5
    chassis_color = "#" + bytes(rng.integers(40, 200, 3).tolist()).hex()
    shapes: list[tuple[str, _Shape]] = [("chassis", ("rectangle", (0, 44, _VEHICLE_WIDTH, 54), chassis_color))]
    for part, variant in zip(PARTS, CLASSES[label], strict=True):
        shapes += [(part, shape) for shape in _SHAPES_BY_VARIANT[variant]]
    for element, (method, coordinates, color) in shapes:
        points = np.reshape(coordinates, (-1, 2))
        if is_mirrored:
            points[:, 0] = _VEHICLE_WIDTH - points[:, 0]
        draw_shape(element, method, origin + scale * points, color)

    mask_ids = np.asarray(mask_image)[::_OVERSAMPLING, ::_OVERSAMPLING]
    masks = {element: mask_ids == mask_id for element, mask_id in _MASK_IDS.items()}
    return Vehicle(image.reduce(_OVERSAMPLING), label, masks)


def generate_scenes(per_class: int, seed: int) -> Iterator[tuple[str, int]]:
    """Yield `per_class` pairs of (label, seed) per class, for `draw`. Different values of `seed` share no scene."""
    for index, label in enumerate(list(CLASSES) * per_class):
        yield label, (seed << 32) + index


def write_folders(root: Path, per_class: int, seed: int, size: int = 224) -> None:
    """Write a data set of PNG files, with one directory per class.

    Args:
        root: The output directory. It is created if it does not exist.
        per_class: The number of images in each class.
        seed: Selects the scenes. Different values give disjoint data sets.
        size: The height and width of each image, in pixels.
    """
    for index, (label, scene_seed) in enumerate(generate_scenes(per_class, seed)):
        class_directory = root / label
        class_directory.mkdir(parents=True, exist_ok=True)
        draw(label, scene_seed, size).image.save(class_directory / f"{index:05}.png")
