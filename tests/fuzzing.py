"""Seeded fuzzing of the card reader and the C kernels' entry points. test_fuzzing.py runs it under AddressSanitizer.

    python -m tests.fuzzing LIBRARY ROUND_COUNT [SEED]
    python -m tests.fuzzing LIBRARY overflow

Every call must return, or reject its input with a ValueError, before the timeout ends the process.
"""

import ctypes
import faulthandler
import json
import sys
import zlib
from collections import Counter
from unittest import mock

import numpy as np

from sdk.errors import ModelError
from sdk.imaging.decoding import Frame, read_image
from sdk.imaging.geometry import Preprocessing
from sdk.kernels import native
from sdk.kernels.compose import Composer
from sdk.kernels.permutations import Surrogate, compute_marginal_contributions, sample_permutations
from sdk.kernels.resize import Crop, resize_crops
from sdk.methods.side.outputs import build_side_explanation
from sdk.models.card import Card, SideCard, decode_card, encode_card
from sdk.models.gallery import Gallery
from sdk.preprocessing.view import View

TIMEOUT_SECONDS = 20
MUTATION_PROBABILITY = 0.04  # per argument; low enough that many calls are valid
EDGE_CASE_VALUES = [0, -1, 1, 0.5, 1e-9, 2**31, 2**64, -1e300, 1e300, None, "", "x", [], {}, [[]], [0, 0], True]


def choose_value(rng, choices):
    return choices[rng.integers(len(choices))]


def mutate_value(rng, valid_value, *edge_cases):
    """Return `valid_value` or, with a low probability, one of `edge_cases`."""
    return choose_value(rng, edge_cases) if rng.random() < MUTATION_PROBABILITY else valid_value


def sample_log_uniform(rng, max_exponent):
    return int(2 ** rng.uniform(0, max_exponent))


def replace_random_node(rng, document):
    """Replace one value, at any depth of a JSON document, with an edge case."""
    parent = document
    while True:
        key = choose_value(rng, list(parent) if isinstance(parent, dict) else range(len(parent)))
        child = parent[key]
        if not child or not isinstance(child, dict | list) or rng.random() < 0.2:
            parent[key] = choose_value(rng, EDGE_CASE_VALUES)
            return
        parent = child


def generate_card_tensor(rng):
    head = SideCard(2, (3, 4), (((0, 1.0),), ((1, 2.0),)), -4.0, 0.4, 0.5, {1: "a"}, (-0.3, 0.1))
    words = encode_card(Card(("a", "b"), Preprocessing((8, 9), 12), "sigmoid", "f", side=head))
    document = json.loads(zlib.decompressobj().decompress(words.tobytes()[8:]))
    replace_random_node(rng, document)
    text = bytearray(mutate_value(rng, json.dumps(document), "[" * 100_000, '{"version":1,"x":' * 50_000).encode())
    text[rng.integers(len(text))] ^= mutate_value(rng, 0, 1, 128)
    payload = zlib.compress(text)
    data = bytearray(b"SLCD" + mutate_value(rng, len(payload), 0, 2**32 - 1).to_bytes(4, "little") + payload)
    data[rng.integers(len(data))] ^= mutate_value(rng, 0, 255)
    return np.frombuffer(data[: mutate_value(rng, None, 0, 7, 20)], np.uint8)


def fuzz_card_reader(rng):
    tensor = generate_card_tensor(rng)
    try:
        card = decode_card(tensor, Card)
    except ModelError:
        raise
    except ValueError as error:
        raise AssertionError("An invalid card must be rejected with a ModelError.") from error
    if card.side and card.side.prototypes == 2:  # an accepted card must be usable
        outputs = {"logits": np.ones(2), "prototypes": np.ones(2), "peaks": np.ones((2, 2))}
        outputs["places"] = np.zeros((2, 2), int)
        view = View((9, 9), (0, 0, 9, 9), (0, 0, 9, 9), None)
        build_side_explanation(card, Gallery(None, ""), view, outputs, None).to_dict()


def generate_frame(rng):
    """Return a frame of random size, color format and strides."""
    height = sample_log_uniform(rng, 9)
    width = sample_log_uniform(rng, 9)
    color = choose_value(rng, ["rgb", "bgr", "nv12"])
    shape = (3 * height, 2 * width) if color == "nv12" else (height, width, choose_value(rng, [1, 3, 3]))
    row_step, column_step = (choose_value(rng, [1, 1, -1, 2]) for _ in range(2))
    pixels = np.zeros((abs(row_step) * shape[0], abs(column_step) * shape[1], *shape[2:]), np.uint8)
    frame = read_image(pixels[::row_step, ::column_step], color)
    if color != "nv12" and rng.random() < 0.2:  # like a JPEG that was decoded at an eighth of its size
        return Frame(frame.pixels, tuple(int(8 * length - rng.integers(8)) for length in frame.size), reduction=8)
    return frame


def fuzz_resize(rng):
    frame = generate_frame(rng)
    corners = np.sort(rng.choice([0, 1, *rng.random(3), 1e-9, 1 - 1e-9], (4, 2)), axis=0) * frame.size
    if rng.random() < 0.4:
        corners = corners.round()
    edge_cases = (np.nan, np.inf, -1, 1e18, -1e-7, frame.size[0] + 1e-7)

    def generate_box(corner_indices):
        coordinates = corners[corner_indices].ravel()
        return [mutate_value(rng, value, *edge_cases) if rng.random() < 0.4 else value for value in coordinates]

    window = generate_box([0, 3])
    region = generate_box([1, 2])
    size = [mutate_value(rng, sample_log_uniform(rng, 7), 0) for _ in range(2)]
    if rng.random() < 0.2 and np.isfinite(region).all():  # a crop at its own scale
        size = [int(np.clip(region[axis + 2] - region[axis], 1, 1024)) for axis in (1, 0)]
    output = np.empty((mutate_value(rng, 1, 0, 2), *size, mutate_value(rng, 3, 1)), np.uint8)
    resize_crops([Crop(frame, region, window)], output, choose_value(rng, ["bilinear", "bicubic", "aliased"]))


def fuzz_composer(rng):
    size = rng.integers(1, 40, 2)
    region_count = rng.integers(1, 300)
    coalition_count = rng.integers(5)
    image, fill = (np.zeros((*mutate_value(rng, size, size + 1), 3), np.uint8) for _ in range(2))
    region_labels = rng.integers(mutate_value(rng, 0, -1), mutate_value(rng, region_count, 2**31, 2**40), size)
    visible_regions = rng.random((coalition_count, mutate_value(rng, region_count, 0, region_count - 1))) < 0.5
    output_shape = (mutate_value(rng, coalition_count, coalition_count + 1), *size, 3)
    output = np.empty(output_shape, mutate_value(rng, np.uint8, bool))
    Composer(image, fill, region_labels)(visible_regions, output)


def generate_weights(rng, *shape):
    scale = mutate_value(rng, 1, 1e30, np.nan, np.inf)
    return scale * rng.normal(size=[mutate_value(rng, length, length + 1) for length in shape])


def fuzz_permutations(rng):
    concept_count, width, output_count = (mutate_value(rng, sample_log_uniform(rng, 7), 0, 128, 129) for _ in range(3))
    readout = generate_weights(rng, width, output_count)
    if rng.random() < 0.2:
        readout = None
        output_count = width
    surrogate = Surrogate(
        generate_weights(rng, width),
        generate_weights(rng, concept_count, width),
        choose_value(rng, ["none", "tanh", "relu", "sigmoid", "decay"]),
        readout,
        generate_weights(rng, output_count),
        choose_value(rng, ["identity", "sigmoid", "softmax"]),
        rng.integers(-1, output_count + 1),
        generate_weights(rng, concept_count, concept_count) if rng.random() < 0.3 else None,
    )
    first_index = mutate_value(rng, 0, -1, 2**31 - 4)
    permutation_count = mutate_value(rng, 3, 0, -1, 2**31)
    seed = choose_value(rng, [0, -1, 2**70])
    permutations = sample_permutations(concept_count, first_index, permutation_count, seed)
    assert (np.sort(permutations) == np.arange(concept_count)).all()
    compute_marginal_contributions(surrogate, first_index, permutation_count, seed)


def trigger_buffer_overflow():
    """Write 10,000 bytes into 5,000. If the sanitizer does not report this, it is not active."""
    native.call_kernel("sl_sample_permutations", bytes(8), 100, 0, 100, np.empty(5000, np.uint8))


def run_fuzz_targets(round_count, seed):
    """Return how many inputs each target accepted and rejected."""
    outcome_counts = Counter()
    np.seterr(all="ignore")
    for round_index in range(round_count):
        for target in (fuzz_card_reader, fuzz_resize, fuzz_composer, fuzz_permutations):
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
            try:
                target(np.random.default_rng([seed, round_index]))
            except ValueError:
                outcome_counts[f"{target.__name__} rejected"] += 1
            else:
                outcome_counts[f"{target.__name__} accepted"] += 1
    return outcome_counts


def main(library_path, round_count, seed=0):
    library = ctypes.CDLL(library_path)
    with mock.patch.object(native, "_load_library", lambda: library):
        if round_count == "overflow":
            trigger_buffer_overflow()
        else:
            print(json.dumps(run_fuzz_targets(int(round_count), int(seed))))


if __name__ == "__main__":
    main(*sys.argv[1:])
