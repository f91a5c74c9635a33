import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import export
import sdk
from export.cli.summary import summarize_model
from export.data.labeled_images import LabeledImages
from export.data.splitting import split_groups
from export.models.thresholds import compute_label_thresholds
from sdk.errors import ModelError
from sdk.evaluation.average_precision import compute_average_precisions
from tests.networks import SIZE, build_small_backbone

COLORS = {"blue": (30, 30, 230), "green": (30, 230, 30), "red": (230, 30, 30)}
SQUARE_EDGE_LENGTH = 20
TRAIN_COUNT = 90


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """A manifest of images with zero to three colored squares, and each test image's boxes by label."""
    root = tmp_path_factory.mktemp("squares")
    rng = np.random.default_rng(0)
    rows = ["path,labels,split"]
    boxes_by_path = {}
    for index in range(TRAIN_COUNT + 40):
        pixels = rng.integers(100, 156, (*SIZE, 3), np.uint8)
        pixels[rng.integers(8) :: 8] = 20  # without a pattern, an image with no label is noise, which is unknown
        pixels[:, rng.integers(16) :: 16] = 235
        boxes = {}
        for (label, color), column in zip(COLORS.items(), rng.permutation(3), strict=True):
            if rng.random() < 0.45:
                x, y = 3 + 26 * column, rng.integers(SIZE[0] - SQUARE_EDGE_LENGTH)
                boxes[label] = np.s_[y : y + SQUARE_EDGE_LENGTH, x : x + SQUARE_EDGE_LENGTH]
                pixels[boxes[label]] = color
        Image.fromarray(pixels).save(root / f"{index}.png")
        rows.append(f"{index}.png,{';'.join(boxes)},{'train' if index < TRAIN_COUNT else 'test'}")
        if index >= TRAIN_COUNT:
            boxes_by_path[root / f"{index}.png"] = boxes
    (root / "labels.csv").write_text("\n".join(rows))
    return root / "labels.csv", boxes_by_path


@pytest.fixture(scope="module")
def checkpoint_path(squares, tmp_path_factory):
    path = tmp_path_factory.mktemp("multi_label") / "side.safetensors"
    export.fit(build_small_backbone(), squares[0], export.Recipe(steps=100, rate=0.05), size=SIZE, int8=False).save(
        path
    )
    export.to_onnx(path, path.with_suffix(".onnx"), precision="fp32", hardware="cpu")
    return path


def test_multi_label_model_gives_evidence_for_each_label_on_its_square(squares, checkpoint_path):
    explainer = sdk.Explainer(checkpoint_path.with_suffix(".onnx"), "cpu")
    thresholds = np.array(explainer.card.side.label_thresholds)
    statuses = set()
    correct_count = 0
    for path, boxes in squares[1].items():
        explanation = explainer.explain(path)
        is_activated = 1 / (1 + np.exp(-explanation.logits)) > thresholds
        assert set(explanation.activated) == set(np.array(list(COLORS))[is_activated])
        statuses.add((explanation.status, min(len(explanation.activated), 2)))
        correct_count += set(explanation.activated) == set(boxes)
        for label in set(explanation.activated) & set(boxes):
            heatmap = sum(item.heatmap() for item in explanation.evidence if item.label == label)
            assert heatmap[boxes[label]].sum() > 0.4 * heatmap.sum()  # the square is 8% of the image
    assert correct_count >= 0.9 * len(squares[1])
    assert {status for status in statuses if status[0] != "unknown"} == {("none", 0), ("decided", 1), ("decided", 2)}

    metrics = sdk.evaluate_model(explainer, squares[0])
    assert metrics.accuracy == correct_count / len(squares[1])
    assert metrics.mean_average_precision > 0.95


def test_multi_label_checkpoint_reports_map_and_rejects_refitting(checkpoint_path):
    model = export.load(checkpoint_path)
    assert model.metadata.report.mean_average_precision > 0.95
    assert "Mean average precision (mAP)" in summarize_model(model, model.build_card(), 10)
    assert export.repair(model, names={0: "square"}).build_card().side.label_thresholds
    with pytest.raises(ModelError, match="multi-label"):
        export.repair(model, off=[0])
    with pytest.raises(ModelError, match="multi-label"):
        export.set_thresholds(model)


def test_compute_average_precisions_matches_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    scores = rng.integers(6, size=(50, 4))
    label_matrix = rng.random((50, 4)) < [0.1, 0.5, 0.9, 0]
    expected = average_precision_score(label_matrix[:, :3], scores[:, :3], average=None)
    assert compute_average_precisions(scores, label_matrix) == [*map(pytest.approx, expected), None]


def test_compute_label_thresholds_separates_each_label_with_enough_images():
    label_matrix = np.arange(20)[:, None] < [10, 10, 4]
    logits = np.where(label_matrix, [-1, 3, -1], [-3, 1, -3])
    thresholds = compute_label_thresholds(logits, label_matrix)
    np.testing.assert_array_equal(thresholds.find_labels(logits)[:, :2], label_matrix[:, :2])
    assert thresholds.label_thresholds[2] == 0.5


@pytest.mark.parametrize("seed", range(20))
def test_split_groups_retains_a_training_image_of_every_label(seed):
    label_matrix = np.zeros((12, 3), bool)
    label_matrix[:6, 0] = label_matrix[6:, 1] = label_matrix[[0, 6], 2] = True
    flags = np.ones(12, bool)
    images = LabeledImages(tuple("abc"), np.arange(12) // 6, None, ~flags, flags, label_matrix=label_matrix)
    images = split_groups(images, seed)
    assert images.count_images_per_class(images.train_indices).all() and len(images.validation_indices)
