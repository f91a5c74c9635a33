import argparse

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from export.conversion.teacher import load_teacher
from export.conversion.weights import load_architecture
from export.models.backbones import create_backbone
from sdk.errors import InvalidArgumentError, ModelError

SIZE = (64, 64)


@pytest.mark.parametrize("layout", ["plain", "checkpoint", "safetensors"])
def test_load_architecture_restores_weights_and_class_count(tmp_path, layout):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    state = network.state_dict()
    path = tmp_path / "weights.pth"
    if layout == "plain":
        torch.save(state, path)
    elif layout == "checkpoint":
        torch.save({"epoch": 3, "state_dict": {f"module.model.{key}": value for key, value in state.items()}}, path)
    else:
        path = tmp_path / "weights.safetensors"
        safetensors.torch.save_file(state, path)
    images = torch.randn(2, 3, *SIZE)
    assert torch.equal(load_architecture("test_resnet", path, SIZE)(images), network(images))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"options": argparse.Namespace()}, "pickled objects"),
        ([1, 2], "no state_dict"),
        ({"a.weight": torch.zeros(2)}, "does not have the weights of test_resnet .*Missing"),
    ],
)
def test_load_architecture_rejects_other_contents(tmp_path, contents, message):
    torch.save(contents, tmp_path / "weights.pth")
    with pytest.raises(ModelError, match=message):
        load_architecture("test_resnet", tmp_path / "weights.pth", SIZE)


def test_load_teacher_requires_preprocessing_of_weights_file():
    with pytest.raises(InvalidArgumentError, match="never guessed"):
        load_teacher("test_resnet", "weights.pth")


@pytest.mark.parametrize("edge_length", [224, 112])
def test_create_backbone_stops_torchvision_classifier_before_pooling(edge_length):
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=3).eval()  # it pools with a function, not a module
    backbone = create_backbone(network, (edge_length, edge_length))
    images = torch.randn(2, 3, edge_length, edge_length)
    features = backbone.extract_undilated_features(images)
    torch.testing.assert_close(network.fc(features.mean((2, 3))), network(images))
    assert backbone(images).shape == (2, 1024, 7, 7)
