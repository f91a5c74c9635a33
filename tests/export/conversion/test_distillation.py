import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import export
import sdk
from export.conversion import distillation, weights
from export.conversion.images import assign_predicted_classes, index_images
from sdk.cli import main
from sdk.errors import DatasetError
from sdk.imaging.geometry import Preprocessing
from sdk.models.card import Card
from tests.networks import SIZE, build_small_classifier

LABELS = ["ash", "birch", "cedar"]
TRANSFORM = transforms.Compose(
    [transforms.Resize(88), transforms.CenterCrop(SIZE), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
)


@pytest.fixture(scope="module")
def conversion(toy_data, tmp_path_factory):
    """The output directory of `sidelight convert` on unlabeled images, the original, and its label for each image."""
    root = tmp_path_factory.mktemp("conversion")
    (root / "images").mkdir()
    for index, path in enumerate(sorted(toy_data.glob("train/*/*.png"))[::2]):
        shutil.copy(path, root / "images" / f"{index}.png")
    paths = sorted((root / "images").iterdir())
    inputs = torch.stack([TRANSFORM(Image.open(path)) for path in paths])
    network = build_small_classifier(3).requires_grad_(False)
    network[-1].weight *= 3 / network(inputs).std(0)[:, None]
    network[-1].bias -= network(inputs).mean(0)  # so that every class is predicted
    torch.save(network.state_dict(), root / "weights.pth")
    (root / "labels.txt").write_text("\n".join(LABELS))
    arguments = f"convert small {root}/images -o {root}/out --weights {root}/weights.pth --labels {root}/labels.txt "
    arguments += "--size 64x80 --resize 88 --mean 0.5 --std 0.25 --scores softmax --precision fp32 --for cpu"
    train_model = distillation.train_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "create_timm_model", lambda *_, num_classes=5: build_small_classifier(num_classes))
        recipe = export.Recipe(steps=150, rate=0.05)
        patch.setattr(
            distillation, "train_model", lambda backbone, features, _: train_model(backbone, features, recipe)
        )
        assert main(arguments.split()) == 0
    return root / "out", network, dict(zip(paths, np.array(LABELS)[network(inputs).argmax(1)], strict=True))


def test_convert_lists_exactly_the_images_on_which_the_model_file_differs(conversion):
    directory, _, original_labels = conversion
    explainer = sdk.Explainer(directory / "side.onnx", "cpu")
    assert explainer.card.labels == tuple(LABELS)
    assert explainer.card.preprocessing == Preprocessing(SIZE, 88)
    differing = {path.name for path, label in original_labels.items() if explainer.explain(path).label != label}
    assert len(differing) < 0.25 * len(original_labels)  # two thirds by chance
    report = json.loads((directory / "report.json").read_text())
    assert {item["image"] for item in report["disagreements"]} == differing
    held_out_count = sum(item["is_held_out"] for item in report["disagreements"])
    assert report["agreement"]["value"] == pytest.approx(1 - held_out_count / report["validation_images"])


def test_convert_claims_no_accuracy(conversion, tmp_path):
    directory = conversion[0]
    assert "accuracy" not in (directory / "report.json").read_text()
    assert sdk.Explainer(directory / "side.onnx", "cpu").card.accuracy is None
    model = export.load(directory / "side.safetensors")
    with pytest.raises(DatasetError, match="cannot show a precision"):
        export.set_thresholds(model, 0.5)


def test_converted_checkpoint_keeps_crop_and_attaches_the_original(conversion):
    directory, network, original_labels = conversion
    explainer = sdk.Explainer(directory / "side.onnx", "cpu")
    model = export.load(directory / "side.safetensors")
    assert model.build_card().preprocessing == explainer.card.preprocessing
    model.attach(network)
    path = next(iter(original_labels))
    pixels = torch.tensor(sdk.preprocess_image(path, explainer.card.preprocessing))[None]
    np.testing.assert_allclose(model(pixels)["logits"][0], explainer.explain(path).logits, atol=1e-3)
    model.metadata.preprocessing = replace(model.metadata.preprocessing, resize=96)
    assert model.build_card().fingerprint != explainer.card.fingerprint


def test_index_images_reads_optional_labels_and_skips_test_split(toy_data):
    images, true_labels = index_images(toy_data, ["tanker", "other"])
    assert all(name.startswith("train/") for name in images.names)
    assert true_labels == ["tanker" if "/tanker/" in name else None for name in images.names]


def test_assign_predicted_classes_drops_a_class_only_on_request(toy_data):
    images, _ = index_images(toy_data, LABELS)
    card = Card(tuple(LABELS), Preprocessing(SIZE), "softmax", "")
    logits = np.zeros((len(images.classes), 3), np.float32)
    logits[::2, 2] = 1
    logits[0, 1] = 2
    with pytest.raises(DatasetError, match=r"'birch' \(1\).*drop_missing_classes"):
        assign_predicted_classes(images, card, logits, False, 0)
    assigned = assign_predicted_classes(images, card, logits, True, 0)
    assert assigned.labels == ("ash", "cedar")
    assert assigned.classes[:3].tolist() == [1, 0, 1]
