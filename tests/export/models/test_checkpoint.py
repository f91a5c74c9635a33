import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from torch import nn

import export
from export.models.backbones import create_backbone
from export.models.checkpoint import (
    CHECKPOINT_VERSION,
    DETECTOR_STATE_KEYS,
    HEAD_STATE_KEYS,
    migrate_metadata_from_version_2,
)
from export.models.heads.l2 import L2Head
from export.models.heads.mxpool import MxpoolHead
from export.models.thresholds import Thresholds
from sdk.errors import ModelError

RELEASED = Path(__file__).parents[2] / "released"
VERSION_1_PATH = RELEASED / "1/side.safetensors"
VERSION_2_PATH = RELEASED / "2/side.safetensors"


def read_raw_checkpoint(path):
    with safetensors.safe_open(path, "numpy") as file:
        document = json.loads(file.metadata()["sidelight"])
    return document, safetensors.numpy.load_file(path)


def test_save_reproduces_the_released_keys_and_values(tmp_path):
    export.load(VERSION_2_PATH).save(tmp_path / "resaved.safetensors")
    document, arrays = read_raw_checkpoint(tmp_path / "resaved.safetensors")
    expected_document, expected_arrays = read_raw_checkpoint(VERSION_2_PATH)
    assert document == migrate_metadata_from_version_2(expected_document)
    np.testing.assert_equal(arrays, expected_arrays)


def test_save_stores_every_metadata_field(tmp_path):
    def count_values(value):
        return sum(map(count_values, value.values())) if isinstance(value, dict) else 1

    model = export.load(VERSION_2_PATH)
    model.save(tmp_path / "resaved.safetensors")
    document, _ = read_raw_checkpoint(tmp_path / "resaved.safetensors")
    assert document.pop("version") == CHECKPOINT_VERSION
    assert count_values(document) == count_values(dataclasses.asdict(model.metadata))


def test_state_dict_keys_are_the_released_ones(side_model):
    _, arrays = read_raw_checkpoint(VERSION_2_PATH)
    released_keys = {key.removeprefix("head.") for key in arrays if key.startswith("head.")}
    assert set(MxpoolHead(4, 3, 2).state_dict()) == HEAD_STATE_KEYS["mxpool"] == released_keys
    assert set(L2Head(4, 3, 2).state_dict()) == HEAD_STATE_KEYS["l2"]
    assert set(side_model.detector.state_dict()) == DETECTOR_STATE_KEYS
    assert list(create_backbone(nn.Conv2d(3, 4, 1), (8, 8)).state_dict()) == ["network.weight", "network.bias"]


def test_load_migrates_version_1():
    model = export.load(VERSION_1_PATH)
    metadata = model.metadata
    assert metadata.labels == ("log truck", "tanker")
    assert (metadata.recipe.context, metadata.recipe.sheet_rate) == (5.0, 0.5)
    assert metadata.thresholds == Thresholds(threshold=0.5, margin=None, precision=None)
    assert (metadata.offset, metadata.names, metadata.switched_off) == ((0, 0), {}, ())
    assert metadata.checked["cpu"].reason == "int8 is no faster here"
    assert (model.training_set, model.held_out) == (None, None)


@pytest.mark.parametrize(
    ("source", "changes", "removed_key", "message"),
    [
        (VERSION_2_PATH, {"version": 4, "labels": 0}, None, "format version 4"),
        (VERSION_2_PATH, {}, "thresholds", "missing required field `thresholds`"),
        (VERSION_2_PATH, {}, "head.centre", "head.centre"),
        (VERSION_1_PATH, {"recipe": []}, None, "not a checkpoint"),
    ],
)
def test_load_rejects_later_version_and_corrupt_contents(source, changes, removed_key, message, tmp_path):
    document, arrays = read_raw_checkpoint(source)
    document.pop(removed_key, None)
    arrays.pop(removed_key, None)
    safetensors.numpy.save_file(arrays, tmp_path / "invalid.safetensors", {"sidelight": json.dumps(document | changes)})
    with pytest.raises(ModelError, match=message):
        export.load(tmp_path / "invalid.safetensors")
