import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis

from export import toy_vehicles
from export.models.novelty import NoveltyDetector
from export.training.novelty import _COVARIANCE_FLOOR, _fit_low_rank_whitening


def test_whitening_gives_the_mahalanobis_distance_of_a_low_rank_covariance():
    deviations = torch.tensor([9.0, 5, 3, 1, 1, 1, 1, 1])
    rotation, _ = torch.linalg.qr(torch.randn(8, 8))
    residuals = torch.randn(20_000, 8) * deviations @ rotation
    basis, shrinkage = _fit_low_rank_whitening(residuals)
    detector = NoveltyDetector({"center": torch.zeros(8), "basis": basis, "shrinkage": shrinkage})
    covariance = np.cov(residuals.T)
    precision = np.linalg.inv(covariance + _COVARIANCE_FLOOR * covariance.trace() / 8 * np.eye(8))
    points = torch.randn(20, 8)
    ratios = detector.whiten(points).norm(dim=1).numpy() / [mahalanobis(p, np.zeros(8), precision) for p in points]
    assert ratios == pytest.approx(ratios.mean(), rel=0.01)


def test_constant_and_noise_images_are_never_decided(explainer):
    rng = np.random.default_rng(1)
    constant = [np.full((50, 70, 3), color, np.uint8) for color in [0, 255, *rng.integers(256, size=(30, 3))]]
    # This backbone's random weights can confuse enlarged noise with a class. The benchmarks test that on real ones.
    noise = [rng.integers(256, size=(edge, edge, 3), dtype=np.uint8) for edge in (64, 80, 200, 900)]
    statuses = [explanation.status for explanation in explainer.explain_many(constant + noise)]
    assert "decided" not in statuses
    assert statuses.count("unknown") > 0.8 * len(statuses)  # the backbone's weights are random


def test_ordinary_images_have_uniform_novelty_and_are_mostly_decided(explainer):
    images = (toy_vehicles.draw(*scene, 96).image for scene in toy_vehicles.generate_scenes(25, 4))
    explanations = list(explainer.explain_many(images))
    assert np.mean([explanation.novelty for explanation in explanations]) == pytest.approx(0.5, abs=0.15)
    decided = [explanation for explanation in explanations if explanation.status == "decided"]
    assert len(decided) > 0.8 * len(explanations)
    assert min(explanation.score for explanation in decided) >= 0.5
