"""The data sets in the data directory, subsets of them, and generated ones."""

import io
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness.caching import create_atomically
from benchmarks.harness.options import Options
from export import toy_vehicles

_QUICK_EDGE_LENGTH = 128
_VALIDATION_FRACTION = 0.2


@dataclass(frozen=True)
class Dataset:
    """Two directories of class directories. `name` is unique among the data sets of a work directory."""

    name: str
    train_directory: Path
    test_directory: Path


def list_images(directory: Path) -> list[Path]:
    """Return the JPEG and PNG files at any depth, sorted."""
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        raise FileNotFoundError(f"{directory} has no images. docs/benchmarks.md describes the data directory.")
    return paths


def sample_images(paths: Sequence[Path], max_count: int) -> list[Path]:
    """Return a seeded sample. A smaller sample is a prefix of a larger one, so cached results stay usable."""
    return [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:max_count]]


def read_pixels(path: Path) -> np.ndarray:
    """Return uint8 [height, width, 3] RGB."""
    return np.asarray(Image.open(path).convert("RGB"))


def load_dataset(options: Options, name: str) -> Dataset:
    """Return a data set of the data directory, or the generated "vehicles", with the split that `options` selects."""
    root = options.data_directory / name
    if name == "vehicles":
        root = options.work_directory / "datasets/vehicles"
        if not root.exists():
            with create_atomically(root) as directory:
                toy_vehicles.write_folders(directory / "train", 40, seed=0)
                toy_vehicles.write_folders(directory / "test", 25, seed=1)
    if options.split == "test":
        return Dataset(name, root / "train", root / "test")
    return create_subset(options, f"{name}-validation", *_split_validation(list_images(root / "train")))


def create_subset(options: Options, name: str, train_paths: Iterable[Path], test_paths: Iterable[Path]) -> Dataset:
    """Return a data set of symbolic links to images, each of which is in a directory named after its class."""
    root = options.work_directory / "datasets" / name
    if not root.exists():
        with create_atomically(root) as directory:
            link_labeled_images(directory / "train", train_paths)
            link_labeled_images(directory / "test", test_paths)
    return Dataset(name, root / "train", root / "test")


def link_labeled_images(directory: Path, paths: Iterable[Path]) -> None:
    """Create class directories of symbolic links."""
    for path in paths:
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        (directory / path.parent.name / path.name).symlink_to(path.resolve())


def link_repeated_images(directory: Path, paths: Sequence[Path], link_count: int) -> list[Path]:
    """Replace `directory` with one of `link_count` symbolic links that cycle through `paths`, and return the links."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    links = [directory / f"{index:06}.jpg" for index in range(link_count)]
    for index, link in enumerate(links):
        link.symlink_to(paths[index % len(paths)].resolve())
    return links


def encode_camera_jpeg(path: Path, width: int, height: int) -> bytes:
    """Enlarge an image, with the sensor noise that gives a camera's JPEG its file size."""
    pixels = np.asarray(Image.open(path).convert("RGB").resize((width, height)))
    noise = np.random.default_rng(0).normal(0, 4, (height, width, 1))
    buffer = io.BytesIO()
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def generate_quick_data(data_directory: Path) -> None:
    """Write a few small toy vehicles under the names of the real data sets."""
    if data_directory.exists():
        return
    with create_atomically(data_directory) as root:
        toy_vehicles.write_folders(root / "cub50/train", 6, seed=0, size=_QUICK_EDGE_LENGTH)
        toy_vehicles.write_folders(root / "cub50/test", 2, seed=1, size=_QUICK_EDGE_LENGTH)
        for seed, name in enumerate(("imagenet100", "coco40", "dashcam"), 2):
            (root / name).mkdir()
            for index, (label, scene_seed) in enumerate(toy_vehicles.generate_scenes(2, seed)):
                toy_vehicles.draw(label, scene_seed, _QUICK_EDGE_LENGTH).image.save(root / name / f"test{index}.jpg")


def _split_validation(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Hold out a contiguous block of each class, since consecutive images can show one physical object."""
    train_paths: list[Path] = []
    validation_paths: list[Path] = []
    for class_directory in sorted({path.parent for path in paths}):
        class_paths = [path for path in paths if path.parent == class_directory]
        if "_num_" in class_paths[0].name:  # in `tiles`, the name starts with the exposure and ends with the tile
            class_paths.sort(key=lambda path: int(path.stem.rpartition("_")[2]))
        validation_count = max(1, round(_VALIDATION_FRACTION * len(class_paths)))
        train_paths += class_paths[:-validation_count]
        validation_paths += class_paths[-validation_count:]
    return train_paths, validation_paths
