from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch

import export
from export.training import extraction, stages
from export.training.activations import compute_activations
from export.training.feature_cache import FeatureCache
from export.training.stages import train_head
from sdk.evaluation.side_metrics import compute_side_metrics
from tests.networks import SIZE, build_small_backbone


def test_fit_produces_accurate_sparse_model(explainer, toy_images):
    labeled_explanations = zip(
        explainer.explain_many(toy_images), (path.parent.name for path in toy_images), strict=True
    )
    metrics = compute_side_metrics(explainer.card.side, labeled_explanations)
    assert metrics.accuracy > 0.6  # one class in eight by chance, and the backbone's weights are random
    assert metrics.global_size == explainer.card.side.prototypes
    assert sum(map(len, explainer.card.side.sheet)) <= 4 * 8
    assert all(row and all(weight > 0 for _, weight in row) for row in explainer.card.side.sheet)
    assert all(len(explainer.gallery[prototype]) == 4 for prototype in range(metrics.global_size))


def create_synthetic_cache(path, class_count, images_per_class):
    """Return a cache and its indices. One cell of each image contains its class's pattern."""
    labels = np.arange(class_count * images_per_class) % class_count
    features = 0.3 * torch.randn(len(labels), 4, 64)
    features[torch.arange(len(labels)), torch.randint(4, (len(labels),))] += torch.randn(class_count, 64)[labels]
    cache = FeatureCache(path, 4, 64, labels)
    cache.append(features)
    return cache, np.arange(len(labels))


@pytest.mark.parametrize(("class_count", "pooling"), [(2, "l2"), (20, "mxpool"), (1000, "l2")])
@pytest.mark.slow
def test_train_head_scales_from_2_to_1000_classes(tmp_path, class_count, pooling):
    cache, indices = create_synthetic_cache(tmp_path / "features", class_count, 20)
    head = train_head(cache, indices[2 * class_count :], export.Recipe(steps=60, pooling=pooling))
    activations = compute_activations(head, cache, indices[: 2 * class_count])
    assert (head.cpu().compute_logits(activations).argmax(1).numpy() == cache.classes[: 2 * class_count]).mean() > 0.9
    assert (head.sheet > 0).any(1).all()


def test_train_head_retains_a_prototype_per_class_at_high_learning_rate(tmp_path):
    cache, indices = create_synthetic_cache(tmp_path / "features", 12, 6)
    cache.classes = np.random.default_rng(0).permutation(cache.classes)
    assert (train_head(cache, indices, export.Recipe(steps=80, rate=5, budget=1)).sheet > 0).any(1).all()


@pytest.mark.parametrize(
    ("owner", "function_name", "interrupt_at"),
    [
        pytest.param(FeatureCache, "append", 2, marks=pytest.mark.slow),
        (FeatureCache, "append", 40),
        pytest.param(stages, "compute_batch_loss", 7, marks=pytest.mark.slow),
        (stages, "compute_batch_loss", 30),
    ],
)
def test_fit_resumes_to_the_same_model_after_interruption(
    toy_data, tmp_path, monkeypatch, side_model, owner, function_name, interrupt_at
):
    def fit(**options):
        return export.fit(build_small_backbone(), toy_data, export.Recipe(steps=40), size=SIZE, int8=False, **options)

    graph = onnx.load_from_string(side_model.graphs["fp32"])
    monkeypatch.setattr(extraction, "trace_network", lambda *_: graph)  # the same graph, without the cost of tracing
    monkeypatch.setattr(stages, "_SECONDS_BETWEEN_SAVES", 0)
    spy = Mock(wraps=getattr(owner, function_name))

    def call_or_interrupt(*arguments):
        if spy.call_count + 1 == interrupt_at:
            raise KeyboardInterrupt
        return spy(*arguments)

    monkeypatch.setattr(owner, function_name, lambda *arguments: spy(*arguments))
    expected_card = fit().build_card()
    expected_call_count = spy.call_count
    spy.reset_mock()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, function_name, call_or_interrupt)
        fit(work=tmp_path)
    assert fit(work=tmp_path).build_card() == expected_card
    assert spy.call_count == expected_call_count  # no completed call was repeated
