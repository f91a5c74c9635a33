import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from export.data.labeled_images import LabeledImages
from export.models import backbones
from export.models.backbones import create_backbone
from export.training.finetuning import adapt_backbone, planner, select_input_size, trainer
from export.training.finetuning.evaluation import compute_mean_recall
from sdk.errors import InvalidArgumentError, OutputError
from sdk.runtimes.pytorch.modules import hash_state_dict

SIZE = (16, 16)


def build_network(channel_count=16):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, channel_count, 3, 2, 1), nn.BatchNorm2d(channel_count), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Conv2d(channel_count, 16, 3, padding=1))


def build_images(counts=(40, 40), size=SIZE, contrast=60):
    """Return noisy images whose class is their dominant color channel. A quarter are validation images."""
    classes = np.repeat(np.arange(len(counts)), counts)
    pixels = np.random.default_rng(0).integers(60, 140, (len(classes), *size, 3), dtype=np.uint8)
    pixels[np.arange(len(classes)), :, :, classes] += contrast
    is_validation = np.arange(len(classes)) % 4 == 0
    labels = tuple(map(str, range(len(counts))))
    return LabeledImages(labels, classes, pixels.__getitem__, is_validation, np.ones(len(classes), bool))


def finetune(images, **options):
    return adapt_backbone(build_network(), images, **{"size": SIZE, "finetune": True, "step_count": 6} | options)


@pytest.fixture
def named_networks(monkeypatch):
    """Resolve the cheap backbone's name to a small network, and any other name to a larger one."""

    def create_network(name, *args, **options):
        return build_network(16 if name == planner._CHEAP_BACKBONE else 512)

    monkeypatch.setattr(backbones, "create_timm_model", create_network)


def test_adapt_backbone_learns_a_rare_class_without_training_on_validation_images(monkeypatch):
    images = build_images((72, 8))
    loaded_indices = []
    recording = dataclasses.replace(
        images, get_image=lambda index: loaded_indices.append(index) or images.get_image(index)
    )
    batch_classes = []
    compute_loss = trainer.compute_loss
    monkeypatch.setattr(trainer, "compute_loss", lambda *args: batch_classes.append(args[1]) or compute_loss(*args))
    adapted = finetune(recording, step_count=40)
    assert adapted.validation_accuracy == 1
    assert torch.cat(batch_classes).float().mean() == pytest.approx(0.5, abs=0.07)
    assert not images.is_validation[loaded_indices[: -len(images.validation_indices)]].any()
    assert adapted.is_finetuned
    assert not any(module.training for module in adapted.backbone.modules())
    assert not any(parameter.requires_grad for parameter in adapted.backbone.parameters())


def test_adapt_backbone_depends_only_on_the_seed_even_if_interrupted(tmp_path, monkeypatch):
    images = build_images()
    expected = hash_state_dict(finetune(images).backbone)
    assert hash_state_dict(finetune(images, seed=1).backbone) != expected
    steps = []
    run_step = trainer.Trainer._run_step

    def interrupt_once(self, step):
        steps.append(step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        run_step(self, step)

    monkeypatch.setattr(trainer, "_SAVE_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(trainer.Trainer, "_run_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        finetune(images, work_directory=tmp_path)
    assert hash_state_dict(finetune(images, work_directory=tmp_path).backbone) == expected
    assert steps == [0, 1, 2, 3, 3, 4, 5]

    (state_path,) = tmp_path.glob("*.finetuning")
    state_path.write_bytes(state_path.read_bytes()[:100])
    with pytest.raises(OutputError, match="corrupt"):
        finetune(images, work_directory=tmp_path)


def test_adapt_backbone_never_changes_a_module_by_default():
    adapted = adapt_backbone(build_network(), build_images(contrast=0), size=SIZE)
    assert not adapted.is_finetuned
    assert hash_state_dict(adapted.backbone) == hash_state_dict(create_backbone(build_network(), SIZE))


def test_adapt_backbone_skips_finetuning_if_frozen_features_suffice(named_networks):
    adapted = adapt_backbone(None, build_images(), size=SIZE)
    assert (adapted.is_finetuned, adapted.validation_accuracy) == (False, 1)
    assert "little to gain" in adapted.reason


def test_adapt_backbone_skips_finetuning_that_exceeds_the_budget(named_networks):
    adapted = adapt_backbone(None, build_images(contrast=0), size=SIZE, time_budget_seconds=1e-6)
    assert not adapted.is_finetuned
    assert "over the budget" in adapted.reason


@pytest.mark.parametrize(
    ("source", "frozen_accuracy", "accuracies", "expected_name", "is_finetuned"),
    [
        (None, 0.6, [0.5, 0.9], planner._CHEAP_BACKBONE, True),
        (None, 0.6, [0.5, 0.61], backbones.BACKBONE_PRESETS[backbones.DEFAULT_BACKBONE].name, False),
        (planner._CHEAP_BACKBONE, 0.9, [0.5], planner._CHEAP_BACKBONE, False),
        ("named", 0.6, [], "named", False),
    ],
)
def test_adapt_backbone_retains_finetuning_only_if_it_pays(
    source, frozen_accuracy, accuracies, expected_name, is_finetuned, named_networks, monkeypatch
):
    remaining_accuracies = list(accuracies)
    monkeypatch.setattr(planner, "measure_frozen_accuracy", lambda *args: frozen_accuracy)
    monkeypatch.setattr(trainer.Trainer, "measure_accuracy", lambda self: remaining_accuracies.pop(0))
    budget = 6 * planner._create_plan(create_backbone(build_network(), SIZE), 1).step_seconds
    adapted = adapt_backbone(source, build_images(), size=SIZE, step_count=5, time_budget_seconds=budget)
    assert (adapted.backbone.spec.name, adapted.is_finetuned, remaining_accuracies) == (expected_name, is_finetuned, [])
    assert (hash_state_dict(adapted.backbone) != hash_state_dict(create_backbone(expected_name, SIZE))) == is_finetuned


def test_adapt_backbone_does_not_finetune_on_the_first_of_several_labels(named_networks):
    images = dataclasses.replace(build_images(contrast=0), label_matrix=np.ones((80, 2), bool))
    assert "one label" in adapt_backbone(None, images, size=SIZE).reason
    with pytest.raises(InvalidArgumentError, match="one label"):
        finetune(images)


@pytest.mark.parametrize("options", [{"step_count": 0}, {"time_budget_seconds": float("nan")}])
def test_adapt_backbone_rejects_invalid_settings(options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        finetune(build_images(), **options)


@pytest.mark.parametrize(
    ("image_size", "stride", "expected"),
    [
        ((45, 45), 32, (112, 112)),
        ((45, 45), 14, (112, 112)),
        ((60, 300), 14, (126, 224)),
        ((96, 96), 32, (224, 224)),
        ((300, 300), 14, (224, 224)),
    ],
)
def test_select_input_size_reduces_the_size_only_for_small_images(image_size, stride, expected):
    backbone = create_backbone(nn.Conv2d(3, 4, stride, stride))
    assert select_input_size(build_images((2, 2), image_size), backbone) == expected


def test_compute_mean_recall_weights_present_classes_equally():
    logits = torch.eye(3)[[0, 0, 0, 0, 2, 1]]
    assert compute_mean_recall(logits, np.array([0, 0, 0, 0, 2, 2])) == 0.75
