"""Modules in the forms that users have them, live and exported."""

import collections
import dataclasses

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune

import export
import sdk
from sdk.errors import InvalidArgumentError, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")

PIXELS = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
Pair = collections.namedtuple("Pair", ["features", "scores"])


@dataclasses.dataclass
class Result:
    embedding: torch.Tensor
    logits: torch.Tensor
    loss: None = None


class Postprocessed(nn.Module):
    """Returns convert(features, logits)."""

    def __init__(self, network, convert):
        super().__init__()
        self.network = network
        self.convert = convert

    def forward(self, images):
        features = self.network[:-1](images)
        return self.convert(features, self.network[-1](features))


def build_network(channel_count=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(channel_count, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)).eval()


def normalize_image(pixels=PIXELS):
    return ((torch.tensor(np.atleast_3d(pixels)) / 255 - 0.5) / 0.25).permute(2, 0, 1)[None]


def describe_module(module, **options):
    defaults = {"size": 16, "resize": "stretch", "mean": 0.5, "std": 0.25, "output": "softmax"}
    return sdk.Classifier(module, **defaults | options)


def assert_scores_match(model, logits, tolerance=1e-4):
    scores = next(sdk.Explainer(model, "cpu").predict_scores([PIXELS]))
    np.testing.assert_allclose(scores, logits.detach().ravel().softmax(0), atol=tolerance)


def prune_network(network):
    prune.l1_unstructured(network[0], "weight", 0.5)
    return network


def quantize_statically(network):
    wrapper = quantization.QuantWrapper(network)
    wrapper.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(wrapper.eval())
    prepared(2 * torch.randn(8, 3, 16, 16).clamp(-1, 1))
    return quantization.convert(prepared)


CONVERSIONS = {
    "pruned": prune_network,
    "scripted": torch.jit.script,
    "frozen": lambda network: torch.jit.freeze(torch.jit.trace(network, normalize_image())),
    "parallel": nn.DataParallel,
    "statically quantized": quantize_statically,
    "dynamically quantized": lambda network: quantization.quantize_dynamic(network, {nn.Linear}),
    "squeezed": lambda network: Postprocessed(network, lambda _, logits: logits.squeeze()),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_module_matches_itself_live_and_exported(name, tmp_path):
    module = CONVERSIONS[name](build_network())
    expected = module(normalize_image())
    assert_scores_match(describe_module(module), expected)
    export.to_onnx(describe_module(module), tmp_path / "model.onnx", hardware="cpu")
    assert_scores_match(tmp_path / "model.onnx", expected, 0.01 if "quantized" in name else 1e-4)


@pytest.mark.parametrize("name", ["frozen", "statically quantized", "dynamically quantized"])
def test_fingerprint_depends_on_weights_outside_parameters(name):
    networks = [build_network(), build_network()]
    networks[1][-1].weight.data.neg_()
    assert len({sdk.Explainer(describe_module(CONVERSIONS[name](n))).card.fingerprint for n in networks}) == 2


def test_one_channel_module_gets_luma(tmp_path):
    module = build_network(channel_count=1)
    expected = module(normalize_image(np.asarray(Image.fromarray(PIXELS).convert("L"))))
    export.to_onnx(describe_module(module), tmp_path / "model.onnx", hardware="cpu")
    for model in (describe_module(module), tmp_path / "model.onnx"):
        assert_scores_match(model, expected, 2e-3)
    with pytest.raises(InvalidArgumentError, match="one channel"):
        sdk.Explainer(describe_module(module, mean=[0.4, 0.5, 0.6]))


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (Result, {}),
        (Pair, {"output_name": "scores"}),
        (Pair, {"labels": list("abcde")}),
        (lambda features, logits: [features, logits], {"output_name": "1"}),
        (lambda features, logits: {"map": features.view(-1, 4, 4, 4), "out": logits[..., None, None]}, {}),
        (lambda features, logits: {"heads": (features, logits)}, {"output_name": "heads.1"}),
    ],
)
def test_explainer_finds_scores_among_several_outputs(convert, options):
    network = build_network()
    assert_scores_match(describe_module(Postprocessed(network, convert), **options), network(normalize_image()))


def test_to_onnx_finds_scores_in_dataclass(tmp_path):
    network = build_network()
    export.to_onnx(describe_module(Postprocessed(network, Result)), tmp_path / "model.onnx", hardware="cpu")
    assert_scores_match(tmp_path / "model.onnx", network(normalize_image()))


@pytest.mark.parametrize(
    ("convert", "options", "message"),
    [
        (Pair, {}, r"several outputs.*features: shape \(3, 64\).*output_name="),
        (Pair, {"output_name": "logits"}, "not among the outputs"),
        (lambda _, logits: logits.argmax(1), {}, "floating-point scores"),
        (lambda _, logits: nn.functional.normalize(logits), {}, "embedding"),
    ],
)
def test_explainer_rejects_ambiguous_or_invalid_outputs(convert, options, message):
    with pytest.raises(sdk.SidelightError, match=message):
        sdk.Explainer(describe_module(Postprocessed(build_network(), convert), **options))


def test_classifier_accepts_scalars_lists_and_tensors():
    forms = [{}, {"size": [16, 16], "mean": [0.5]}, {"size": np.int64(16), "std": torch.tensor([[[0.25]]])}]
    assert len({sdk.Explainer(describe_module(build_network(), **form)).card.fingerprint for form in forms}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": [123.7, 116.3, 103.5]}, "divide both by 255"),
        ({"std": 58.4}, "divide both by 255"),
        ({"size": (3, 16, 16)}, "`size=`"),
        ({"resize": "squash"}, "`resize=`"),
        ({"interpolation": "area"}, "`interpolation=`"),
        ({"output": "logits"}, "`output=`"),
        ({"labels": set("abcde")}, "no order"),
        ({"labels": dict(enumerate("abcde", 1))}, "Index 0"),
    ],
)
def test_classifier_rejects_invalid_description(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        sdk.Explainer(describe_module(build_network(), **options))


@pytest.mark.parametrize("text", ['{"1": "b", "0": "a"}', '{"b": 1, "a": 0}', '["a", "b"]'])
def test_classifier_orders_labels_of_json_file(text, tmp_path):
    (tmp_path / "labels.json").write_text(text)
    module = Postprocessed(build_network(), lambda _, logits: logits[:, :2])
    assert sdk.Explainer(describe_module(module, labels=tmp_path / "labels.json")).card.labels == ("a", "b")


def test_get_class_index_accepts_synonym_and_tensor():
    labels = ["tench, Tinca tinca", "cardigan", "Cardigan, corgi", "Pembroke, corgi", "tabby, tabby cat"]
    card = sdk.Explainer(describe_module(build_network(), labels=labels)).card
    assert [card.get_class_index(target) for target in ("Tinca tinca", "tabby", torch.tensor(3))] == [0, 4, 3]
    with pytest.raises(InvalidArgumentError, match="several classes"):
        card.get_class_index("corgi")
    with pytest.raises(InvalidArgumentError, match="one integer"):
        card.get_class_index(torch.tensor(0.5))


@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
def test_weights_file_is_not_called_corrupt(name, tmp_path):
    save = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
    save(build_network().state_dict(), tmp_path / name)
    with pytest.raises(ModelError, match="holds weights"):
        export.to_onnx(tmp_path / name, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="holds weights"):
        sdk.Explainer(tmp_path / name)
