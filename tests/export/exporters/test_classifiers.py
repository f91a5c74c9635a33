import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
import transformers
from onnx import numpy_helper, parser
from PIL import Image
from scipy.special import expit, softmax
from torch import nn

import export
import sdk
from sdk.errors import ModelError, SidelightError
from sdk.models.companion import read_companion
from tests.networks import SIZE, build_small_classifier, compute_torch_logits

METADATA = {"resize": "stretch", "mean": [0.5], "std": [0.25]}


def predict_scores(model, image):
    return next(sdk.Explainer(model, "cpu").predict_scores([image]))


def predict_before_and_after_export(model, image, tmp_path):
    """Return the scores of the PyTorch module and those of its exported file."""
    export.to_onnx(model, tmp_path / "model.onnx", hardware="cpu")
    return predict_scores(model, image), predict_scores(tmp_path / "model.onnx", image)


@pytest.mark.slow
def test_to_onnx_matches_timm_transform(sample_image, tmp_path):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(Image.fromarray(sample_image))[None])[0].softmax(0).detach()
    for actual in predict_before_and_after_export(model, sample_image, tmp_path):
        np.testing.assert_allclose(actual, expected, atol=0.02)
    card = sdk.Explainer(tmp_path / "model.onnx", "cpu").card
    assert (card.labels[0], len(set(card.labels))) == ("tench", 1000)
    layer = read_companion(tmp_path / "model.companion", card.fingerprint)
    assert np.array_equal(layer["last_layer.weight"], model.fc.weight.detach())


@pytest.mark.parametrize(
    ("processor", "problem_type"),
    [
        (transformers.ConvNextImageProcessor(size={"shortest_edge": 64}), None),
        (transformers.ViTImageProcessor(size={"height": 48, "width": 64}), "multi_label_classification"),
    ],
    ids=["crop and softmax", "stretch and sigmoid"],
)
def test_to_onnx_matches_hugging_face_processor(sample_image, tmp_path, processor, problem_type):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate("xyz")), problem_type=problem_type)
    model = transformers.ResNetForImageClassification(config).eval()
    for component in (model, processor):
        component.save_pretrained(tmp_path / "hub")
    card = export.to_onnx(str(tmp_path / "hub"), tmp_path / "model.onnx", hardware="cpu")
    logits = model(**processor(Image.fromarray(sample_image), return_tensors="pt")).logits[0].detach()
    assert card.labels == ("x", "y", "z")
    expected = logits.sigmoid() if problem_type else logits.softmax(0)
    np.testing.assert_allclose(predict_scores(tmp_path / "model.onnx", sample_image), expected, atol=2e-3)


def test_to_onnx_matches_torchvision_transform(sample_image, tmp_path, monkeypatch):
    model = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setattr(torchvision.models, "get_model", lambda name, weights: model)  # Avoids a download.
    export.to_onnx("torchvision:squeezenet1_1", tmp_path / "model.onnx", hardware="cpu")
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    expected = model(transform(Image.fromarray(sample_image))[None])[0].softmax(0).detach()
    np.testing.assert_allclose(predict_scores(tmp_path / "model.onnx", sample_image), expected, rtol=0.02)


@pytest.mark.parametrize(
    ("class_count", "activation", "metadata", "expected"),
    [
        (5, nn.Identity(), {"output": "sigmoid"}, expit),
        (5, nn.Softmax(1), {}, softmax),
        (5, nn.Sigmoid(), {"output": "sigmoid", "probabilities": True}, expit),
        (1, nn.Flatten(0), {"probabilities": False}, lambda logits: expit([-logits[0], logits[0]])),
        (1, nn.Sigmoid(), {"probabilities": True}, lambda logits: expit([-logits[0], logits[0]])),
    ],
)
def test_classifier_converts_each_output_type_to_scores(
    sample_image, tmp_path, class_count, activation, metadata, expected
):
    network = build_small_classifier(class_count)
    image = sample_image[: SIZE[0], : SIZE[1]]
    model = sdk.Classifier(nn.Sequential(network, activation), size=SIZE, **METADATA, **metadata)
    for actual in predict_before_and_after_export(model, image, tmp_path):
        np.testing.assert_allclose(actual, expected(compute_torch_logits(network, [image])[0].numpy()), atol=1e-4)


def test_explainer_runs_module_in_eval_mode_and_restores_it(classifier, sample_image):
    network = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), classifier.model)
    network[0].train()
    network[1].train()
    first, second = (predict_scores(replace(classifier, model=network), sample_image) for _ in range(2))
    assert np.array_equal(first, second)
    assert (network[1].training, network[2].training, network[0].num_batches_tracked) == (True, False, 0)


WEIGHTS = np.random.default_rng(0).normal(size=(4 * 6 * 3, 3)).astype(np.float32)


def write_linear_classifier(path, shape, activation="Identity", opset=11):
    """Write a linear classifier with a fixed batch size of one, as old exporters write."""
    size = int(np.prod(shape))
    model = parser.parse_model(
        f"""<ir_version: 7, opset_import: ["": {opset}]>
        linear (float{shape} image) => (float[1, 3] out) <int64[2] flat = {{1, {size}}}> {{
            row = Reshape(image, flat)
            logits = MatMul(row, w)
            out = {activation}(logits)
        }}"""
    )
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS[:size], "w"))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("shape", "metadata", "convert_layout"),
    [
        ([1, 3, 4, 6], {}, lambda x: x.transpose(2, 0, 1)),
        ([1, 4, 6, 3], {}, lambda x: x),
        ([1, 3, 4, 6], {"bgr": True}, lambda x: x[..., ::-1].transpose(2, 0, 1)),
        ([1, 1, 4, 6], {}, lambda x: x @ [0.299, 0.587, 0.114]),
    ],
    ids=["NCHW", "NHWC", "BGR", "grayscale"],
)
def test_to_onnx_adapts_external_onnx_file(sample_image, tmp_path, shape, metadata, convert_layout):
    (tmp_path / "labels.txt").write_bytes("\ufeffcat\r\n\r\nchien, é \r\nowl\r\n\r\n".encode())
    source = sdk.Classifier(
        write_linear_classifier(tmp_path / "external.onnx", shape, "Softmax"),
        tmp_path / "labels.txt",
        **METADATA,
        **metadata,
    )
    card = export.to_onnx(source, tmp_path / "model.onnx", hardware="cpu")
    assert (card.labels, card.output) == (("cat", "chien, é", "owl"), "softmax")
    images = [sample_image[top : top + 4, 60:66] for top in (20, 60, 90)]
    for actual, image in zip(sdk.Explainer(tmp_path / "model.onnx", "cpu").predict_scores(images), images, strict=True):
        features = convert_layout((image / 255 - 0.5) / 0.25).ravel()
        np.testing.assert_allclose(actual, softmax(features @ WEIGHTS[: len(features)]), atol=1e-4)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"output": "softmax"}, "never guessed.*resize, mean, std"),
        (METADATA, "output="),
        (METADATA | {"output": "softmax", "labels": ["one", "two"]}, "2 labels for the classifier's 3"),
        (METADATA | {"size": (9, 9)}, r"takes images of \(4, 6\)"),
    ],
)
def test_to_onnx_rejects_missing_or_contradictory_metadata(tmp_path, metadata, message):
    with pytest.raises(SidelightError, match=message):
        export.to_onnx(
            sdk.Classifier(write_linear_classifier(tmp_path / "external.onnx", [1, 3, 4, 6]), **metadata),
            tmp_path / "out.onnx",
        )


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x, "shape"),
        (lambda x: x.mean((2, 3)) * torch.nan, "NaN"),
        (lambda x: x.mean((0, 2, 3))[None], "shape"),
    ],
)
def test_explainer_rejects_invalid_classifier_outputs(classifier, forward, message):
    module = nn.Identity()
    module.forward = forward
    with pytest.raises(ModelError, match=message):
        sdk.Explainer(replace(classifier, model=module, labels=None))


def test_to_onnx_fingerprints_metadata_and_never_overwrites_source(tmp_path):
    source = sdk.Classifier(
        write_linear_classifier(tmp_path / "external.onnx", [1, 3, 4, 6]), output="softmax", **METADATA
    )
    changes = [{}, {"labels": list("xyz")}, {"resize": 9}, {"output": "sigmoid"}]
    assert len({export.to_onnx(replace(source, **change), tmp_path / "a.onnx").fingerprint for change in changes}) == 4
    with pytest.raises(SidelightError, match="overwrite"):
        export.to_onnx(source, source.model)


def test_explainers_sharing_module_serialize_calls(classifier, sample_image):
    network = nn.Sequential(nn.Identity(), nn.BatchNorm2d(3), classifier.model)
    network[0].register_forward_hook(lambda *_: time.sleep(0.002))
    explainers = [sdk.Explainer(replace(classifier, model=network)) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda explainer: list(explainer.predict_scores([sample_image] * 80)), explainers))
    assert (network[1].training, network[1].num_batches_tracked) == (True, 0)
