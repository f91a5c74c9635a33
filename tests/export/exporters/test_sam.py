import os

import numpy as np
import pytest
import torch

import export
from export.graph import serialization
from sdk.errors import ModelError
from sdk.runtimes.onnxruntime.session import create_cpu_session
from tests.networks import write_small_sam_checkpoint


@pytest.mark.slow
def test_export_sam_matches_segment_anything_package(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "_MAX_EMBEDDED_BYTES", 0)  # Uses external weights, as ViT-H does.
    path, sam = write_small_sam_checkpoint(tmp_path / "sam.pth")
    directory = export.export_sam(path, tmp_path / "segmenter", "cpu")
    image = np.random.default_rng(0).integers(256, size=(1, 256, 256, 3), dtype=np.uint8)
    points = np.array([[0.2, 0.7], [0.9, 0.1], [0.5, 0.5]], np.float32)
    (embedding,) = create_cpu_session(directory / "encoder.onnx").run(["embedding"], {"image": image})
    masks, ious = create_cpu_session(directory / "decoder.onnx").run(
        ["masks", "iou"], {"embedding": embedding, "points": points}
    )

    prompts = {"point_coords": torch.tensor(points * 256 - 0.5)[:, None], "point_labels": torch.ones(3, 1)}
    (expected,) = sam(
        [{"image": torch.tensor(image[0]).permute(2, 0, 1), "original_size": (256, 256), **prompts}], True
    )
    np.testing.assert_allclose(masks, expected["low_res_logits"], atol=2e-3)
    np.testing.assert_allclose(ious, expected["iou_predictions"], atol=2e-3)


class DirectoryCreatingPickle:
    """Creates the directory `path` when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_export_sam_rejects_other_checkpoints_without_running_them(tmp_path):
    for content in ({"fc.weight": torch.ones(2)}, [1, 2], DirectoryCreatingPickle(tmp_path / "ran")):
        torch.save(content, tmp_path / "other.pth")
        with pytest.raises(ModelError, match="not a checkpoint of the segment-anything"):
            export.export_sam(tmp_path / "other.pth", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["other.pth"]
