import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import sdk
from sdk.methods.base import Explanation, OverlayContent, describe_target
from sdk.methods.records import ExplanationRecord
from sdk.methods.registry import METHODS, MethodEntry
from sdk.preprocessing.view import create_view
from sdk.rendering.figure import Figure

RELEASED_DIRECTORY = Path(__file__).parents[2] / "released" / "2"


class UniformRecord(ExplanationRecord, kw_only=True):
    level: float


@dataclass(frozen=True, eq=False)
class UniformExplanation(Explanation):
    method = "uniform"
    record_type = UniformRecord

    level: float

    def heatmap(self):
        return np.full(self.view.size[::-1], self.level, np.float32)

    def build_overlay(self, pixels):
        return OverlayContent(self._format_title(), [])

    def _build_figure(self, display):
        return Figure(self._format_title(), "", [("", display.image)], ("", "", ""), [], [])

    def _encode_fields(self):
        return {"level": self.level}

    @classmethod
    def _decode_fields(cls, record, view, model_path):
        return {"level": record.level}


class UniformMethod:
    """A minimal third method, which attributes the top logit to every pixel."""

    name = "uniform"
    is_single_pass = True
    max_batch_size = 1
    worker_count = 1
    min_decoded_edge_length = 0

    def __init__(self, context, settings):
        self.context = context
        self.settings = settings

    def describe_settings(self, target_index):
        return describe_target(self.context.card, target_index)

    def explain(self, crops, target_index, masks=None):
        card = self.context.card
        (logits,) = self.context.run_model(crops, ["logits"])[0]
        label = card.labels[logits.argmax()]
        explanation = UniformExplanation(
            label=label,
            score=card.compute_scores(logits).max(),
            predicted=label,
            logits=logits,
            view=create_view(crops[0]),
            fingerprint=card.fingerprint,
            precision=card.precision,
            settings=self.describe_settings(target_index),
            level=logits.max(),
        )
        return [explanation]


def test_new_method_needs_one_module_and_one_row(explainer, monkeypatch, tmp_path):
    monkeypatch.setitem(METHODS, "uniform", MethodEntry(f"{__name__}:UniformMethod", f"{__name__}:UniformExplanation"))
    image_directory = RELEASED_DIRECTORY / "images"
    sdk.explain_folder(explainer, image_directory, tmp_path / "run.parquet", "uniform")
    row = next(sdk.read_rows(tmp_path / "run.parquet"))
    loaded = sdk.load(row)
    assert isinstance(loaded, UniformExplanation)
    assert loaded.to_dict() == explainer.explain(image_directory / row["path"], "uniform").to_dict()
    assert loaded.label.encode() in loaded.encode(".html")


def test_resolve_method_selects_by_model_name_or_settings(explainer, classifier_file):
    settings = sdk.EEAC(budget=8)
    assert explainer.resolve_method().name == "side"
    assert sdk.Explainer(classifier_file, "cpu").resolve_method().name == "eeac"
    assert explainer.resolve_method("eeac").settings == sdk.EEAC()
    assert explainer.resolve_method(settings).settings is settings


def test_side_rejects_masks(explainer, sample_image):
    with pytest.raises(sdk.InvalidArgumentError, match="does not use `masks=`"):
        explainer.explain(sample_image, "side", masks=np.zeros(sample_image.shape[:2], int))


def test_side_imports_neither_scipy_nor_rendering():
    program = (
        "import sys, sdk\n"
        "sdk.load(sdk.Explainer(sys.argv[1], 'cpu').explain(sys.argv[2]).to_dict())\n"
        "print([name for name in ('scipy', 'sdk.rendering') if name in sys.modules])"
    )
    arguments = [RELEASED_DIRECTORY / "side.onnx", RELEASED_DIRECTORY / "images" / "0.png"]
    assert subprocess.check_output([sys.executable, "-c", program, *arguments], text=True).strip() == "[]"
