from dataclasses import dataclass

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from export.models.backbones import Backbone, BackboneSpec, create_backbone, restore_backbone
from sdk.errors import SidelightError
from sdk.models.classifier import Normalisation
from sdk.runtimes.pytorch.modules import hash_state_dict, normalize_pixels
from tests.networks import build_small_backbone, build_small_classifier


@dataclass
class Output:
    features: torch.Tensor
    pooled: torch.Tensor


class Postprocessed(nn.Module):
    def __init__(self, inner, postprocess):
        super().__init__()
        self.inner = inner
        self.postprocess = postprocess

    def forward(self, images):
        return self.postprocess(self.inner(images))


def insert_global_tokens(features, index, token_count):
    tokens = features.flatten(2).transpose(1, 2)
    global_tokens = tokens.mean(1, keepdim=True).expand(-1, token_count, -1)
    return torch.cat([tokens[:, :index], global_tokens, tokens[:, index:]], 1)


@pytest.mark.parametrize(
    "name",
    [
        *("resnet10t", "mobilenetv3_small_050", "convnext_atto", "swin_tiny_patch4_window7_224"),
        *("vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "vit_small_patch14_reg4_dinov2"),
        "pit_ti_224",
    ],
)
def test_create_backbone_matches_timm_feature_map(name):
    network = timm.create_model(name, num_classes=0, **({"img_size": 98} if "dinov2" in name else {})).eval()
    size = (98, 98) if "dinov2" in name else (224, 224)
    images = torch.randn(1, 3, *size)
    actual = create_backbone(network, size)(images)
    if hasattr(network, "forward_intermediates") and name != "mobilenetv3_small_050":
        expected = network.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)[0]
        assert actual.shape == expected.shape
        if "vit" in name or "deit" in name or "pit" in name:
            torch.testing.assert_close(actual, expected)
    else:
        assert actual.shape == (1, network.num_features, 7, 7)


def test_create_backbone_does_not_modify_the_module():
    network = build_small_classifier()[0].train()
    create_backbone(network)
    assert network.training
    assert all(parameter.requires_grad for parameter in network.parameters())


def test_create_backbone_reads_last_feature_map_of_classifier():
    network = build_small_classifier()
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(create_backbone(network, (64, 64))(images), network[0](images))


def test_create_backbone_rejects_network_without_feature_map_and_misspelled_name():
    with pytest.raises(SidelightError, match="returns no feature map"):
        create_backbone(nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2)), (8, 8))
    with pytest.raises(SidelightError, match="Did you mean resnet50"):
        create_backbone("resnett50")


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda features: features,
        lambda features: features.permute(0, 2, 3, 1),
        lambda features: {"layer4": features, "logits": features.mean((2, 3))},
        lambda features: Output(features, features.mean((2, 3))),
        lambda features: (features[:, :2], [features], None),
        lambda features: features.flatten(2),
        lambda features: insert_global_tokens(features, 0, 9),
        lambda features: insert_global_tokens(features, 32, 1),
        lambda features: insert_global_tokens(features, 64, 4),
        lambda features: insert_global_tokens(features, 64, 4)[:, [64, *range(64), 65, 66, 67]],
    ],
)
def test_create_backbone_finds_the_layout_when_all_axes_have_one_length(postprocess):
    network = nn.Conv2d(3, 8, 4, 4)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(create_backbone(Postprocessed(network, postprocess), (32, 32))(images), network(images))


def test_create_backbone_rejects_pooled_features():
    with pytest.raises(SidelightError, match="before its pooling"):
        create_backbone(nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.AdaptiveAvgPool2d(1)), (32, 32))


def test_create_backbone_gives_a_one_channel_module_pillows_grayscale():
    network = nn.Conv2d(1, 8, 4, 4)
    normalization = Normalisation((0.5,), (0.25,))
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    gray = torch.tensor(np.array(Image.fromarray(pixels).convert("L")))[None, None]
    actual = create_backbone(network, (32, 32), normalization)(
        normalize_pixels(torch.tensor(pixels)[None], normalization)
    )
    torch.testing.assert_close(actual, network((gray / 255 - 0.5) / 0.25), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("name", "size", "expected_grid"),
    [
        ("resnet10t", (64, 64), (8, 8)),
        ("resnet10t", (48, 224), (12, 7)),
        ("resnet10t", (32, 32), (8, 8)),
        ("test_efficientnet_gn", (100, 100), (7, 7)),
        ("test_convnext", (64, 64), (8, 8)),
        ("test_vit", (64, 64), (8, 8)),
    ],
)
def test_create_backbone_dilates_and_preserves_the_original_features(name, size, expected_grid):
    network = timm.create_model(name, num_classes=0, **({"img_size": size} if "vit" in name else {})).eval()
    backbone = create_backbone(network, size)
    images = torch.randn(2, 3, *size)
    features = backbone(images)
    assert features.shape[2:] == backbone.grid == expected_grid
    expected = network.forward_intermediates(images, indices=1, norm=True)[0]
    if "vit" in name:
        expected = expected[:, 1:].unflatten(1, (4, 4)).permute(0, 3, 1, 2)
    y_shifts, x_shifts = backbone.dilation.shifts
    actual = features[:, :, y_shifts.index(0) :: len(y_shifts), x_shifts.index(0) :: len(x_shifts)]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert hash_state_dict(backbone.network) == hash_state_dict(network)


def test_create_backbone_matches_a_dilated_convolution_and_shifts_only_the_last_stage():
    network = nn.Sequential(nn.Conv2d(3, 4, 3, 4, 1), nn.Conv2d(4, 4, 1, 2), nn.Conv2d(4, 4, 3, 1, 1))
    reference = nn.Sequential(nn.Conv2d(3, 4, 3, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, 1, 2, dilation=2))
    reference.load_state_dict(network.state_dict())
    images = torch.randn(2, 3, 32, 48)
    backbone = create_backbone(network, (32, 48))
    torch.testing.assert_close(backbone(images), reference(images))
    assert backbone.dilation.module_name == "1"


def test_create_backbone_centers_dilated_patches_on_their_cells():
    backbone = create_backbone(nn.AvgPool2d(16), (32, 32))
    pixel_rows = (torch.arange(32.0) + 0.5)[:, None].expand(1, 3, 32, 32)
    centers = backbone(pixel_rows)[0, 0, 1:-2, 3] / 4
    assert (centers - (torch.arange(1, 6) + 0.5)).abs().max() <= 0.5


def test_create_backbone_rejects_an_input_with_fewer_pixels_than_cells():
    with pytest.raises(SidelightError, match=r"size=\(4, 4\)"):
        create_backbone(nn.Conv2d(3, 8, 2, 2), (4, 4))


@pytest.mark.parametrize("min_grid_edge_length", [1, 7])
def test_restore_backbone_reproduces_undilated_and_dilated_grids(min_grid_edge_length):
    spec = BackboneSpec(None, (32, 64), Normalisation())
    original = Backbone(build_small_backbone(), spec, min_grid_edge_length)
    images = torch.randn(1, 3, 32, 64)
    assert torch.equal(restore_backbone(build_small_backbone(), spec, original.grid)(images), original(images))
    with pytest.raises(SidelightError, match="was trained on"):
        restore_backbone(nn.Conv2d(3, 4, 1), spec, original.grid)


@pytest.mark.parametrize("size", [None, (64, 80)])
def test_create_backbone_matches_a_hugging_face_model_and_its_processor(size, tmp_path):
    dimensions = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=56, patch_size=8, **dimensions))
    processor = transformers.ViTImageProcessor(size=56, image_mean=[0.1, 0.2, 0.3], image_std=[0.4, 0.5, 0.6])
    model.eval().save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    backbone = create_backbone(str(tmp_path), size)
    assert backbone.spec.size == (size or (56, 56))
    pixels = np.random.default_rng(0).integers(256, size=(*backbone.spec.size, 3), dtype=np.uint8)
    inputs = processor(pixels, do_resize=False, return_tensors="pt")
    expected = model.vit(**inputs, interpolate_pos_encoding=True).last_hidden_state[:, 1:]
    actual = backbone(normalize_pixels(torch.tensor(pixels)[None], backbone.spec.normalisation))
    torch.testing.assert_close(actual.flatten(2).transpose(1, 2), expected, atol=1e-4, rtol=1e-4)
    assert hash_state_dict(create_backbone(str(tmp_path), size)) == hash_state_dict(backbone)
