"""Train a SIDE model on crops of five photographs, and explain a sixth. Then explain a ResNet-50 with EEAC.

The photographs come with scikit-image. The astronaut (NASA) and the rocket (SpaceX) are in the public domain. The cat
(Stefan van der Walt) and the coffee (Rachel Michetti) are CC0. The two views of the motorcycle are from the Middlebury
2014 stereo benchmark (Scharstein et al.).
"""

import shlex
import sys
from pathlib import Path

import skimage.data
import torch
from PIL import Image
from torchvision.transforms import v2

from sdk.cli import main

CROPS_PER_CLASS = 30


def run_command(*arguments: object) -> None:
    """Print a `sidelight` command line and run it. Exit if it fails."""
    words = [str(argument) for argument in arguments]
    print(f"\n$ sidelight {shlex.join(words)}", flush=True)
    if exit_code := main(words):
        sys.exit(exit_code)


def write_crops(image: Image.Image, class_directory: Path) -> None:
    """Write randomly rotated, cropped and recolored copies of `image`."""
    augment = v2.Compose(
        [
            v2.RandomRotation(10, v2.InterpolationMode.BILINEAR, fill=128),
            v2.RandomResizedCrop(224, scale=(0.3, 1.0), ratio=(0.9, 1.6)),
            v2.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.3),
        ]
    )
    class_directory.mkdir(parents=True, exist_ok=True)
    for index in range(CROPS_PER_CLASS):
        augment(image).save(class_directory / f"{index:02}.png")


def run_demo(output_directory: Path) -> None:
    """Write the data set, the models and the figures into `output_directory`."""
    left_view, right_view, _ = skimage.data.stereo_motorcycle()
    pixels_by_label = {
        "astronaut": skimage.data.astronaut(),
        "cat": skimage.data.cat(),
        "coffee": skimage.data.coffee(),
        "motorcycle": left_view,
        "rocket": skimage.data.rocket(),
    }
    torch.manual_seed(0)
    for label, pixels in pixels_by_label.items():
        write_crops(Image.fromarray(pixels), output_directory / "crops" / label)
    motorcycle_path = output_directory / "motorcycle.png"
    coffee_path = output_directory / "coffee.png"
    Image.fromarray(right_view).save(motorcycle_path)
    Image.fromarray(pixels_by_label["coffee"]).save(coffee_path)

    model_directory = output_directory / "model"
    side_figure_path = output_directory / "side.png"
    run_command("train", output_directory / "crops", "-o", model_directory, "--backbone", "accurate")
    run_command("explain", model_directory / "side.onnx", motorcycle_path, "-o", side_figure_path)

    classifier_path = output_directory / "resnet50.onnx"
    segmenter_directory = output_directory / "segmenter"
    eeac_figure_path = output_directory / "eeac.png"
    run_command("export", "resnet50.a1_in1k", "-o", classifier_path)
    run_command("export-sam", "-o", segmenter_directory)
    run_command("explain", classifier_path, coffee_path, "-o", eeac_figure_path, "--segmenter", segmenter_directory)

    print("\nOpen these:", side_figure_path, eeac_figure_path, model_directory / "report.html", sep="\n  ")


if __name__ == "__main__":
    run_demo(Path(sys.argv[1]))
