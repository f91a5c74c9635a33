"""Each family of timm and transformers classifiers gives its library's own logits, or is rejected with the cause."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

import export
import sdk
from sdk.errors import InvalidArgumentError, ModelError
from sdk.runtimes.pytorch import metadata

COLORS = Image.fromarray(np.random.default_rng(1).integers(256, size=(7, 7, 3), dtype=np.uint8))
IMAGES = [COLORS.resize(size, Image.Resampling.BICUBIC) for size in ((611, 402), (333, 517))]


class TinyNetwork(nn.Module):
    """Accepts any input size, and its logits depend on position and color."""

    def __init__(self, class_count=24):
        super().__init__()
        self.head = nn.Linear(3 * 8 * 8, class_count, bias=False)

    def forward(self, images):
        return self.head(nn.functional.adaptive_avg_pool2d(images.float(), 8).flatten(1))


def assert_logits_match(model, compute_expected, tolerance=0.01):
    explainer = sdk.Explainer(model, "cpu")
    for image in IMAGES:
        actual = explainer.game(image, masks=[np.ones(image.size[::-1], bool)]).logits
        with torch.no_grad():
            expected = compute_expected(image)[0].numpy()
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def assert_timm_logits_match(model, tolerance=0.01, **data_options):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model, data_options))
    assert_logits_match(model, lambda image: model(transform(image)[None]), tolerance)


def list_timm_preprocessing():
    """Return each way in which timm's pretrained models crop, as (width at a height of 64, mode, fraction, filter)."""
    configs = set()
    for name in timm.list_pretrained():
        config = timm.get_pretrained_cfg(name)
        if config.input_size[0] == 3:
            aspect_ratio = config.input_size[2] / config.input_size[1]
            configs.add((round(64 * aspect_ratio), config.crop_mode, config.crop_pct, config.interpolation))
    return sorted(configs)


@pytest.mark.parametrize(
    ("width", "crop_mode", "crop_pct", "interpolation"),
    [
        *list_timm_preprocessing(),
        (192, "center", 0.875, "bicubic"),
        (40, "border", 0.9, "bilinear"),
        (64, "center", 1.15, "bicubic"),
        (64, "center", 0.9, "nearest"),
        (80, "squash", 0.9, "lanczos"),
    ],
)
def test_explainer_reproduces_timm_preprocessing(width, crop_mode, crop_pct, interpolation):
    model = TinyNetwork()
    model.pretrained_cfg = {"crop_mode": crop_mode, "crop_pct": crop_pct, "interpolation": interpolation}
    model.pretrained_cfg["input_size"] = (3, 64, width)
    assert_timm_logits_match(model)


@pytest.mark.parametrize("name", timm.list_models("test_*"))
def test_explainer_reproduces_timm_architecture(name):
    assert_timm_logits_match(timm.create_model(name).eval(), tolerance=0.03)


def test_explainer_uses_size_that_timm_model_was_built_for():
    model = timm.create_model("test_vit", img_size=(32, 64), num_classes=4).eval()
    assert_timm_logits_match(model, input_size=(3, 32, 64))


def test_explainer_drops_labels_of_replaced_timm_head():
    model = timm.create_model("test_resnet")
    model.fc = nn.Linear(model.num_features, 3)
    assert sdk.Explainer(model).card.labels == ("0", "1", "2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 0}, "no classifier.*embedding"),
        ({"pretrained_cfg_overlay": {"num_classes": 512}}, "no labels.*embedding"),
    ],
)
def test_explainer_rejects_timm_embedding(options, message):
    with pytest.raises(sdk.SidelightError, match=message):
        sdk.Explainer(timm.create_model("test_resnet", **options))


def test_explainer_asks_for_output_type_of_multi_label_timm_head():
    model = timm.create_model("test_resnet", num_classes=20)
    nn.init.constant_(model.fc.bias, -3)  # each label is present in 5% of images
    with pytest.raises(InvalidArgumentError, match="multi-label"):
        sdk.Explainer(model)
    assert sdk.Explainer(sdk.Classifier(model, output="sigmoid")).card.output == "sigmoid"


def test_explainer_reads_timm_model_inside_transformers(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    assert_logits_match(model, lambda image: model(**processor(image)).logits)


def build_model_with_processor(processor, monkeypatch):
    model = TinyNetwork()
    model.config = transformers.PreTrainedConfig(num_labels=24)
    monkeypatch.setattr(metadata, "_load_image_processor", lambda name: processor)
    return model


REJECTION_CAUSES = {
    "imagegpt": "no `pixel_values`|no fixed",
    "siglip2": "no fixed input size",
    "textnet": "shape",
    "shieldgemma2": "num_crops",
}


@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.keys() - {"timm_wrapper"}))
def test_explainer_reproduces_or_rejects_default_processor(model_type, monkeypatch):
    class_names = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type)
    if not class_names:
        pytest.skip("this family uses the processor of another")
    options = {"size": {"height": 320, "width": 240}} if model_type == "donut-swin" else {}
    processor = getattr(transformers, class_names["torchvision"])(**options)
    model = build_model_with_processor(processor, monkeypatch)
    if model_type in REJECTION_CAUSES:
        with pytest.raises(ModelError, match=REJECTION_CAUSES[model_type]):
            sdk.Explainer(model)
    else:
        assert_logits_match(model, lambda image: model(processor(image, return_tensors="pt").pixel_values), 0.02)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("EfficientNet", {"resample": 0, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"include_top": False, "do_center_crop": True}),
        ("ViT", {"resample": 1, "do_rescale": False, "do_normalize": False}),
        ("PoolFormer", {"size": {"height": 64, "width": 96}, "crop_size": {"height": 64, "width": 96}}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
    ],
)
def test_explainer_reproduces_processor_options(family, options, monkeypatch):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    model = build_model_with_processor(processor, monkeypatch)
    assert_logits_match(model, lambda image: model(processor(image, return_tensors="pt").pixel_values))


def test_explainer_rejects_processor_that_rotates_until_preprocessing_is_stated(monkeypatch):
    processor = transformers.DonutImageProcessor(size={"height": 96, "width": 64}, do_align_long_axis=True)
    model = build_model_with_processor(processor, monkeypatch)
    with pytest.raises(ModelError, match="pixels differ"):
        sdk.Explainer(model)
    explainer = sdk.Explainer(sdk.Classifier(model, size=64, resize="stretch", mean=0.5, std=0.5))
    assert explainer.card.preprocessing.size == (64, 64)


def test_explainer_rejects_model_that_needs_another_input(monkeypatch):
    processor = transformers.ViTImageProcessor()
    preprocess = processor.preprocess
    processor.preprocess = lambda *args, **kwargs: {**preprocess(*args, **kwargs), "gain": torch.tensor(9)}
    model = build_model_with_processor(processor, monkeypatch)
    model.forward = lambda images, gain=1: gain * TinyNetwork.forward(model, images)
    with pytest.raises(ModelError, match=r"gain.*outputs"):
        sdk.Explainer(model)


def save_tiny_vit(directory, processor, **options):
    sizes = {"image_size": 32, "patch_size": 8, "hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, initializer_range=0.2, **sizes, **options)
    for component in (transformers.ViTForImageClassification(config), processor):
        component.save_pretrained(directory)
    return transformers.AutoModelForImageClassification.from_pretrained(directory).eval()


def test_explainer_interpolates_position_embeddings_for_another_size(tmp_path):
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model = save_tiny_vit(tmp_path, processor, num_labels=5)

    def compute_expected(image):
        inputs = processor(image, size={"height": 48, "width": 64}, return_tensors="pt")
        return model(**inputs, interpolate_pos_encoding=True).logits

    assert_logits_match(sdk.Classifier(model, size=(48, 64)), compute_expected)


@pytest.mark.parametrize("options", [{"num_labels": 3, "problem_type": "regression"}, {"num_labels": 1}])
def test_explainer_rejects_regression_head(tmp_path, options):
    with pytest.raises(sdk.SidelightError, match="regression"):
        sdk.Explainer(save_tiny_vit(tmp_path, transformers.ViTImageProcessor(), **options))


def test_explainer_rejects_transformers_model_without_classifier(tmp_path):
    model = save_tiny_vit(tmp_path, transformers.ViTImageProcessor(size={"height": 32, "width": 32}))
    with pytest.raises(ModelError, match="embeddings"):
        sdk.Explainer(model.vit)


def test_to_onnx_keeps_padding_and_explanation_stays_inside_image(tmp_path):
    processor = transformers.DonutImageProcessor(size={"height": 32, "width": 32})
    model = save_tiny_vit(tmp_path / "model", processor, num_labels=5)
    export.to_onnx(str(tmp_path / "model"), tmp_path / "model.onnx", hardware="cpu")
    assert_logits_match(tmp_path / "model.onnx", lambda image: model(**processor(image, return_tensors="pt")).logits)

    width, height = IMAGES[0].size
    halves = np.indices((height, width))[0] // (height // 2)
    explanation = sdk.Explainer(tmp_path / "model.onnx", "cpu").explain(IMAGES[0], "eeac", masks=halves)
    explanation.save(tmp_path / "explanation.json")
    explanation.save(tmp_path / "explanation.png")
    assert explanation.region == sdk.load(tmp_path / "explanation.json").region == (0, 0, width, height)
    assert [concept.area for concept in explanation.concepts] == pytest.approx([0.5, 0.5], abs=0.03)
