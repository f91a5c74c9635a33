"""Logistic regression on the pooled features of a SIDE model's backbone."""

import warnings
from pathlib import Path

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit

import export
import sdk
from benchmarks.harness.caching import load_or_compute
from benchmarks.harness.datasets import Dataset, list_images
from benchmarks.harness.models import ModelFiles, load_torch_model, run_torch_model

_BATCH_SIZE = 16
_INVERSE_PENALTIES = (1, 10, 100, 1000, 10_000)


def predict_with_dense_heads(files: ModelFiles, dataset: Dataset) -> dict[str, dict[str, list]]:
    """Return, for "average" and "max" pooling, each test image's `is_correct` and softmax `confidence`."""
    return load_or_compute(files.directory / "dense_heads.json", _fit_and_predict, files, dataset)


def _fit_and_predict(files: ModelFiles, dataset: Dataset) -> dict[str, dict[str, np.ndarray]]:
    model = load_torch_model(files)
    card = sdk.Explainer(files.onnx_path, "cpu").card
    train_features, train_labels = _extract_features(model, card, dataset.train_directory)
    test_features, test_labels = _extract_features(model, card, dataset.test_directory)
    results = {}
    for pooling, features in train_features.items():
        # One scale for all channels keeps their relative sizes, and makes one range of penalties suit any backbone.
        mean = features.mean(0)
        scale = np.linalg.norm(features - mean, axis=1).mean()
        # The penalty is selected on a fifth of the training images. The head is then refitted on all of them.
        split = StratifiedShuffleSplit(1, test_size=0.2, random_state=0)
        search = GridSearchCV(LogisticRegression(max_iter=300), {"C": _INVERSE_PENALTIES}, cv=split)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            search.fit((features - mean) / scale, train_labels)
        scores = search.predict_proba((test_features[pooling] - mean) / scale)
        results[pooling] = {"is_correct": search.classes_[scores.argmax(1)] == test_labels, "confidence": scores.max(1)}
    return results


def _extract_features(model: export.SideModel, card: sdk.Card, directory: Path) -> tuple[dict, np.ndarray]:
    """Return float32 [images, channels] for each pooling, and the images' labels."""
    paths = list_images(directory)
    averages = []
    maxima = []
    for start in range(0, len(paths), _BATCH_SIZE):
        batch = [sdk.preprocess_image(path, card.preprocessing) for path in paths[start : start + _BATCH_SIZE]]
        _, features = run_torch_model(model, np.stack(batch))
        averages.append(features.mean((2, 3)).cpu().numpy())
        maxima.append(features.amax((2, 3)).cpu().numpy())
    labels = np.array([path.parent.name for path in paths])
    return {"average": np.concatenate(averages), "max": np.concatenate(maxima)}, labels
