import contextlib
import json
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdk.errors import InvalidArgumentError, ModelError
from sdk.imaging.geometry import Preprocessing
from sdk.models.card import CARD_VERSION, MAX_CARD_BYTES, Card, SideCard, decode_card, encode_card
from sdk.models.held_out import HeldOutStatistics, SignalStatistics

BIRD_CARD = Card(("Blue_Jay", "Cardinal", "Crow"), Preprocessing((8, 8)), "softmax", "f")
FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)

# Every field that has a default has another value here.
SIDE_CARD = SideCard(2, (3, 4), (((0, 1.5),), ((1, 2.0),)), -4.0, 0.25, 1.5, {1: "wheel"}, (0.125, -0.25))
FULL_CARD = Card(("a", "b"), Preprocessing((8, 9), 12, "bicubic"), "sigmoid", "f", "int8", "gpu", 0.5, SIDE_CARD)
VERSION_2_DOCUMENT = (
    b'{"labels":["a","b"],"preprocessing":{"size":[8,9],"resize":12,"interpolation":"bicubic"},"output":"sigmoid",'
    b'"fingerprint":"f","precision":"int8","hardware":"gpu","accuracy":0.5,'
    b'"side":{"prototypes":2,"grid":[3,4],"sheet":[[[0,1.5]],[[1,2.0]]],"bias":-4.0,"threshold":0.25,"margin":1.5,'
    b'"names":{"1":"wheel"},"offset":[0.125,-0.25]},"version":2}'
)


def decode_document(document):
    payload = zlib.compress(document)
    return decode_card(np.frombuffer(b"SLCD" + len(payload).to_bytes(4, "little") + payload, np.uint8), Card)


def test_encode_card_writes_version_3_keys():
    expected = json.loads(VERSION_2_DOCUMENT) | {"version": 3}
    added_keys = {"bit_depth": 12, "resize_mode": "contain", "pad_color": (1, 2, 3), "rounding": "floor"}
    expected["preprocessing"] |= added_keys | {"pad_color": [1, 2, 3]}
    signal = {"image_count": 3, "mean": 0.5, "variance": 0.25, "class_means": [0.25, 1.0]}
    names = ("novelty", "unknown", "undecided", "evidence", "prototype_use")
    held_out = {"class_counts": [2, 1], "profiles": [[1.0], [1.0]], "signals": dict.fromkeys(names, signal)}
    expected["side"]["held_out"] = held_out
    signals = dict.fromkeys(names, SignalStatistics(3, 0.5, 0.25, (0.25, 1.0)))
    side = replace(SIDE_CARD, held_out=HeldOutStatistics((2, 1), ((1.0,), (1.0,)), signals))
    card = replace(FULL_CARD, preprocessing=replace(FULL_CARD.preprocessing, **added_keys), side=side)
    document = zlib.decompress(encode_card(card).tobytes()[8:])
    assert json.loads(document) == expected
    assert decode_document(document) == card


def test_decode_card_migrates_version_2():
    assert decode_document(VERSION_2_DOCUMENT) == replace(FULL_CARD, version=2)


def test_decode_card_migrates_version_1():
    document = b"""{"labels": ["a", "b"],
        "preprocessing": {"size": [8, 9], "resize": null, "interpolation": "bilinear"},
        "output": "sigmoid", "fingerprint": "f", "precision": "int8", "hardware": "gpu", "accuracy": 0.5, "version": 1,
        "side": {"prototypes": 2, "grid": [3, 4], "sheet": [[[0, 1.5]], [[1, 2.0]]], "bias": -4.0, "threshold": 0.5}}"""
    side = SideCard(2, (3, 4), (((0, 1.5),), ((1, 2.0),)), -4.0, 0.5)
    expected = Card(("a", "b"), Preprocessing((8, 9)), "sigmoid", "f", "int8", "gpu", 0.5, side, version=1)
    assert decode_document(document) == expected
    without_head = json.loads(document) | {"side": None}
    assert decode_document(json.dumps(without_head).encode()) == replace(expected, side=None)


@pytest.mark.parametrize("key", ["precision", "resize", "threshold", "offset"])
def test_decode_card_rejects_missing_key(key):
    with pytest.raises(ModelError, match=f"missing required field `{key}`"):
        decode_document(VERSION_2_DOCUMENT.replace(key.encode(), b"renamed"))


@given(st.lists(st.text(), min_size=1, max_size=9), FINITE_FLOATS, st.sampled_from([None, 9, (9, 12)]))
def test_decode_card_inverts_encode_card(labels, weight, resize):
    side = SideCard(2, (3, 4), (((1, weight),),) * len(labels), weight)
    card = Card(tuple(labels), Preprocessing((8, 9), resize), "sigmoid", "f", side=side)
    assert decode_card(encode_card(card), Card) == card


@given(st.integers(0, 10_000), st.integers(-(2**31), 2**31 - 1), st.integers(0, 60))
def test_decode_card_never_returns_corrupt_values(index, value, length):
    words = encode_card(BIRD_CARD)[0].copy()
    words[index % len(words)] = value
    with contextlib.suppress(ModelError):
        assert decode_card(words[:length], Card) == BIRD_CARD


def test_decode_card_rejects_later_version():
    with pytest.raises(ModelError, match="Upgrade Sidelight"):
        decode_card(encode_card({"version": CARD_VERSION + 1, "something": "else"}), Card)


def test_decode_card_rejects_document_over_size_limit():
    with pytest.raises(ModelError, match="larger than"):
        decode_card(encode_card(replace(BIRD_CARD, fingerprint="f" * (MAX_CARD_BYTES + 1))), Card)


@pytest.mark.parametrize("target", ["blue jay", "Blu_Jay", "jay"])
def test_get_class_index_suggests_similar_labels(target):
    with pytest.raises(InvalidArgumentError, match="Did you mean 'Blue_Jay'"):
        BIRD_CARD.get_class_index(target)
