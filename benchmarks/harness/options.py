"""The options that every benchmark receives."""

import argparse
import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

DATASET_NAMES = ("cub50", "beans", "signs", "tiles", "vehicles")
METHOD_NAMES = ("side", "grad-cam", "lime", "eeac", "eeac-blur")
RESNET18 = "resnet18.a1_in1k"
RESNET50 = "resnet50.a1_in1k"
TINY_RESNET = "test_resnet.r160_in1k"

# Each option's default in a full run, and in quick mode.
_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "work_directory": (Path("out/benchmarks"), Path("out/quick")),
    "backbone": (None, TINY_RESNET),
    "size": (None, 112),
    "classifier": (RESNET50, TINY_RESNET),
    "recipe": ([], [("steps", 40)]),
    "datasets": (DATASET_NAMES, ("cub50",)),
    "image_count": (200, 8),
    "curve_image_count": (50, 2),
    "scene_count": (200, 1),
    "seed_count": (1, 1),
}


@dataclass(frozen=True)
class Options:
    """The command's options. `add_option_arguments` describes each."""

    data_directory: Path
    work_directory: Path
    quick: bool
    threads: int | None
    backbone: str | None
    size: int | None
    classifier: str
    recipe: list[tuple[str, Any]]
    precision: str | None
    training_hardware: str
    datasets: tuple[str, ...]
    split: str
    image_count: int
    curve_image_count: int
    scene_count: int
    seed_count: int
    methods: tuple[str, ...]

    def select(self, full: T, quick: T) -> T:
        """Return `quick` in quick mode, and otherwise `full`."""
        return quick if self.quick else full


def add_option_arguments(parser: argparse.ArgumentParser) -> None:
    """Add one argument for each field of `Options` except `data_directory`."""
    add = parser.add_argument
    add("--quick", action="store_true", help="check that the code runs, on tiny generated data; ignore the values")
    add("--work", dest="work_directory", type=Path, help="for models and cached results (default: out/benchmarks)")
    add("--threads", type=int, help="the runtime's thread count, where no time is measured")
    add("--backbone", help="SIDE's backbone (default: Sidelight's)")
    add("--size", type=int, help="the edge length of SIDE's input (default: the backbone's)")
    add("--classifier", help=f"the timm ResNet that EEAC explains (default: {RESNET50})")
    add("--recipe", nargs="+", type=_parse_assignment, metavar="FIELD=VALUE", help="fields of export.Recipe")
    add("--precision", choices=("fp32", "int8"), help="of SIDE's model file (default: the one that export selects)")
    add("--train-on", dest="training_hardware", choices=("cpu", "gpu"), default="cpu", help="(default: cpu)")
    add("--datasets", nargs="+", metavar="NAME", help=f"directories in DATA (default: {' '.join(DATASET_NAMES)})")
    add("--split", choices=("test", "validation"), default="test", help="validation: a fifth of the training images")
    add("--images", dest="image_count", type=_parse_count, help="for each data set (default: 200)")
    add("--curve-images", dest="curve_image_count", type=_parse_count, help="for insertion and deletion (default: 50)")
    add("--scenes", dest="scene_count", type=_parse_count, help="for funny_birds (default: 200)")
    add("--seeds", dest="seed_count", type=_parse_count, help="training runs for each accuracy (default: 1)")
    add("--methods", nargs="+", choices=METHOD_NAMES, default=METHOD_NAMES, help="for funny_birds (default: all)")


def create_options(arguments: argparse.Namespace, data_directory: Path | None) -> Options:
    """Fill in the defaults. Without `data_directory`, generated data goes into the work directory."""
    values = {name: value for name, value in vars(arguments).items() if name != "names"}
    for name, (full_default, quick_default) in _DEFAULTS.items():
        if values[name] is None:
            values[name] = quick_default if arguments.quick else full_default
    return Options(data_directory=data_directory or values["work_directory"] / "data", **values)


def _parse_count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def _parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `name=value`, where the value is a Python literal or a bare word."""
    name, value = text.split("=", 1)
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value
