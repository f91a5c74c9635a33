"""`gallery=False` must give what a model with no companion gives, in every output."""

import shutil

import pytest

import sdk
from sdk.cli import main
from tests import videos


def read_output(path):
    return [file.read_bytes() for file in ([path] if path.is_file() else sorted(path.rglob("*.png")))]


@pytest.mark.parametrize(
    "command",
    [
        "explain MODEL image.png -o OUT/figure.png",
        "explain MODEL image.png -o OUT/figure.html",
        "explain MODEL images -o OUT/run.html",
        "explain MODEL images -o OUT/figures",
        "explain MODEL drive.mp4 -o OUT/run.html",
        "explain MODEL drive.mp4 -o OUT/figures",
        "report MODEL -o OUT/model.html",
        "report run.jsonl --images images --model MODEL -o OUT/run.html",
        "report run.jsonl --images images --model MODEL -o OUT/figures",
        "report image.json --images image.png --model MODEL -o OUT/figure.png",
    ],
)
def test_no_gallery_omits_training_images(command, explainer, side_file, toy_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    shutil.copy(toy_images[0], "image.png")
    shutil.copy(toy_images[0], "images")
    videos.write_video(tmp_path / "drive.mp4", videos.generate_frames(1))
    explainer.explain("image.png").save("image.json")
    sdk.explain_folder(explainer, "images", "run.jsonl")
    model_without_companion = shutil.copy(side_file, tmp_path)

    def run_command(directory, model, *options):
        (tmp_path / directory).mkdir()
        arguments = [str(model) if word == "MODEL" else word.replace("OUT", directory) for word in command.split()]
        assert main([*arguments, *options]) == 0
        return read_output(tmp_path / arguments[-1])

    expected = run_command("expected", model_without_companion)
    assert run_command("private", side_file, "--no-gallery") == expected
    assert run_command("public", side_file) != expected
