import numpy as np
import pytest
import torch

import export
from export.data.dataset import load_dataset
from export.models import backbones
from export.training import backbone_selection, fitting
from export.training.backbone_selection import select_backbone
from sdk.errors import ModelError
from tests.networks import SIZE, build_small_backbone


@pytest.fixture(autouse=True)
def replace_timm_models(monkeypatch):
    monkeypatch.setattr(backbones, "create_timm_model", lambda *_, **__: build_small_backbone())


def test_select_backbone_keeps_named_backbone_frozen_at_its_own_size(toy_data, tmp_path):
    images = load_dataset(toy_data, 0)
    adapted, result = select_backbone("fast", images, export.Recipe(), None, None, tmp_path)
    assert (adapted.backbone.spec.size, adapted.is_finetuned) == ((224, 224), False)
    assert result is images


def test_fit_finetunes_on_final_split_and_stores_weights(toy_data, tmp_path, monkeypatch):
    splits = []

    def adapt_backbone(source, images, **options):
        splits.append(images.validation_indices)
        return original_adapt_backbone(source, images, **options)

    def train_model(backbone, features, recipe):
        splits.append(features.images.validation_indices)
        return original_train_model(backbone, features, recipe)

    original_adapt_backbone = backbone_selection.adapt_backbone
    original_train_model = fitting.train_model
    monkeypatch.setattr(backbone_selection, "adapt_backbone", adapt_backbone)
    monkeypatch.setattr(fitting, "train_model", train_model)
    recipe = export.Recipe(steps=10, finetune=True, finetune_steps=3, occlusion_weight=0)
    model = export.fit(None, toy_data, recipe, size=SIZE, int8=False)
    np.testing.assert_array_equal(*splits)
    assert "fine-tuned for 3 steps" in model.metadata.report.backbone_choice
    assert not torch.equal(model.backbone.network[0].weight, build_small_backbone()[0].weight)

    export.repair(model, names={0: "wheel"}).save(tmp_path / "side.safetensors")
    loaded = export.load(tmp_path / "side.safetensors")
    pixels = torch.randint(256, (2, *SIZE, 3), dtype=torch.uint8)
    torch.testing.assert_close(loaded(pixels), model(pixels))
    with pytest.raises(ModelError, match="stored weights do not fit"):
        loaded.attach(torch.nn.Conv2d(3, 4, 8, 8))
