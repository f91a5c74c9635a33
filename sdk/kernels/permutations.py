"""Random permutations of concepts, and their marginal contributions on a surrogate (kernels/permutations.h)."""

import struct
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from sdk.core import gpu
from sdk.kernels.cuda import launch_kernel
from sdk.kernels.native import call_kernel

# In the order of the enums in kernels/permutations.h.
Activation = Literal["none", "tanh", "relu", "sigmoid", "decay"]
Link = Literal["identity", "sigmoid", "softmax"]

MAX_CONCEPTS = 128  # SL_MAX_CONCEPTS
_LANE_COUNT = 32  # SL_LANE_COUNT
_MAX_WARP_COUNT = 4096
_SURROGATE_STRUCT = struct.Struct("=6Q6i")  # sl_surrogate
_PADDING_LOGIT = -1e30  # has no weight in a softmax


@dataclass(frozen=True)
class Surrogate:
    """A model of a game, in the form that the kernel evaluates. For a coalition z of zeros and ones:

        hidden = activation(hidden_bias + z · hidden_weights)
        logits = hidden · output_weights + output_bias + Σ_{i ≤ j} z_i · pairwise_weights[i, j] · z_j
        value = link(logits)[target]

    Attributes:
        hidden_bias: [width].
        hidden_weights: [concept_count, width].
        activation: "decay" is exp(−x).
        output_weights: [width, output_count]. With softmax it may be None: the hidden units are then the logits.
        output_bias: [output_count].
        link: The function from logits to values.
        target: The index of the output that is the value.
        pairwise_weights: Symmetric [concept_count, concept_count]. Must be None with softmax.
    """

    hidden_bias: NDArray
    hidden_weights: NDArray
    activation: Activation
    output_weights: NDArray | None
    output_bias: NDArray
    link: Link
    target: int = 0
    pairwise_weights: NDArray | None = None


def sample_permutations(concept_count: int, first_index: int, permutation_count: int, seed: int) -> NDArray[np.uint8]:
    """Return part of the sequence of permutations that `seed` defines.

    Each permutation with an odd index is the reverse of the one before it.

    Args:
        concept_count: From 1 to `MAX_CONCEPTS`.
        first_index: The index of the first permutation in the sequence.
        permutation_count: How many permutations to return.
        seed: Any integer; used modulo 2⁶⁴.

    Returns:
        uint8 [permutation_count, concept_count]: the concepts in the order in which they join.

    Raises:
        ValueError: A count or index is out of range.
    """
    _check_counts(concept_count, first_index, permutation_count)
    permutations = np.empty((permutation_count, concept_count), np.uint8)
    seed_bytes = struct.pack("=Q", int(seed) % 2**64)
    call_kernel("sl_sample_permutations", seed_bytes, concept_count, first_index, permutation_count, permutations)
    return permutations


def compute_marginal_contributions(
    model: Surrogate, first_index: int, permutation_count: int, seed: int, device: int | None = None
) -> NDArray[np.float32]:
    """Return what each concept adds to the surrogate's value, in the permutations of `sample_permutations`.

    Args:
        model: The surrogate.
        first_index: The index of the first permutation in the sequence.
        permutation_count: How many permutations to evaluate.
        seed: Any integer; used modulo 2⁶⁴.
        device: The index of a CUDA device, or None for the CPU.

    Returns:
        float32 [permutation_count, concept_count], on the host.

    Raises:
        ValueError: A count or index is out of range, or the shapes in `model` do not match.
    """
    concept_count = len(model.hidden_weights)
    _check_counts(concept_count, first_index, permutation_count)
    _check_shapes(model)
    model = _pad_to_lanes(model)
    arrays = [model.hidden_bias, model.hidden_weights, model.output_weights, model.output_bias, model.pairwise_weights]
    arrays = [None if array is None else np.ascontiguousarray(array, np.float32) for array in arrays]
    shape = (permutation_count, concept_count)

    if device is None or not permutation_count:
        marginals = np.empty(shape, np.float32)
        addresses = [0 if array is None else array.ctypes.data for array in arrays]
        model_struct = _pack_surrogate(model, addresses, seed)
        call_kernel("sl_compute_marginals", model_struct, first_index, permutation_count, marginals)
        return marginals

    cupy = gpu.import_cupy()
    warp_count = min(permutation_count, _MAX_WARP_COUNT)
    with gpu.use_device(device):
        device_arrays = [None if array is None else cupy.asarray(array) for array in arrays]
        addresses = [0 if array is None else array.data.ptr for array in device_arrays]
        scratch = cupy.empty((warp_count, 2 * len(model.hidden_bias) + len(model.output_bias)), np.float32)
        device_marginals = cupy.empty(shape, np.float32)
        arguments = (_pack_surrogate(model, addresses, seed), first_index, permutation_count, scratch, device_marginals)
        launch_kernel("permutations", (warp_count,), _LANE_COUNT, *arguments)
        return device_marginals.get()


def _check_counts(concept_count: int, first_index: int, permutation_count: int) -> None:
    if not 1 <= concept_count <= MAX_CONCEPTS:
        raise ValueError(f"concept_count must be in [1, {MAX_CONCEPTS}], got {concept_count}.")
    if not 0 <= first_index <= first_index + permutation_count < 2**31:
        raise ValueError(
            "first_index and permutation_count must not be negative, and must sum to less than 2**31, "
            f"got {first_index} and {permutation_count}."
        )


def _check_shapes(model: Surrogate) -> None:
    concept_count, width = model.hidden_weights.shape
    output_count = len(model.output_bias)
    if not width:
        raise ValueError(f"hidden_weights must have at least one column, got shape {model.hidden_weights.shape}.")
    if not 0 <= model.target < output_count:
        raise ValueError(f"target must be in [0, {output_count}), got {model.target}.")
    if model.output_weights is None and (model.link != "softmax" or width != output_count):
        raise ValueError(
            f"output_weights=None requires softmax over {width} outputs, got {model.link} over {output_count}."
        )
    if model.pairwise_weights is not None and model.link == "softmax":
        raise ValueError("pairwise_weights must be None with link='softmax'.")
    for name, array, expected_shape in (
        ("hidden_bias", model.hidden_bias, (width,)),
        ("output_weights", model.output_weights, (width, output_count)),
        ("pairwise_weights", model.pairwise_weights, (concept_count, concept_count)),
    ):
        if array is not None and array.shape != expected_shape:
            raise ValueError(f"{name} must have shape {expected_shape}, got {array.shape}.")


def _pad_to_lanes(model: Surrogate) -> Surrogate:
    """Return an equivalent surrogate with a multiple of 32 hidden units, and with 1 or a multiple of 32 outputs."""
    unit_padding = (0, -len(model.hidden_bias) % _LANE_COUNT)
    model = replace(model, hidden_weights=np.pad(model.hidden_weights, ((0, 0), unit_padding)))
    if model.output_weights is None:
        logit_bias = np.pad(model.hidden_bias + model.output_bias, unit_padding, constant_values=_PADDING_LOGIT)
        return replace(model, hidden_bias=logit_bias)
    if model.link == "softmax":
        output_padding = (0, -len(model.output_bias) % _LANE_COUNT)
        return replace(
            model,
            hidden_bias=np.pad(model.hidden_bias, unit_padding),
            output_weights=np.pad(model.output_weights, (unit_padding, output_padding)),
            output_bias=np.pad(model.output_bias, output_padding, constant_values=_PADDING_LOGIT),
        )
    return replace(
        model,
        hidden_bias=np.pad(model.hidden_bias, unit_padding),
        output_weights=np.pad(model.output_weights[:, [model.target]], (unit_padding, (0, 0))),
        output_bias=model.output_bias[[model.target]],
        target=0,
    )


def _pack_surrogate(model: Surrogate, addresses: list[int], seed: int) -> bytes:
    """Return the `sl_surrogate` of a padded surrogate whose five arrays are at `addresses`."""
    return _SURROGATE_STRUCT.pack(
        *addresses,
        int(seed) % 2**64,
        *model.hidden_weights.shape,
        len(model.output_bias),
        get_args(Activation).index(model.activation),
        get_args(Link).index(model.link),
        model.target,
    )
