"""The `card` output, through which a graph carries its own description."""

import numpy as np
import onnx

from export.graph.builder import GraphBuilder, set_tensor_type
from sdk.models.card import encode_card

CARD_NAME = "card"
_WORDS_NAME = "card_words"


def add_card(builder: GraphBuilder, card: object, is_batched: bool = False) -> None:
    """Add the output `card`: a constant int32 [1, length] that encodes the dataclass `card`.

    Args:
        builder: The graph.
        card: The card.
        is_batched: Whether to repeat the row for each image, as a server's dynamic batching requires of every output.
    """
    words = encode_card(card)
    constant = builder.add_constant(words, np.int32, builder.reserve_name(_WORDS_NAME))
    output_name = builder.reserve_name(CARD_NAME)
    if is_batched:
        batch_size = builder.add_node(
            "Gather", builder.add_node("Shape", builder.graph.inputs[0]), builder.add_indices(0)
        )
        shape = builder.add_node("Concat", batch_size, builder.add_indices(1), axis=0)
        output = builder.add_node("Expand", constant, shape, output_name=output_name)
    else:
        output = builder.add_node("Identity", constant, output_name=output_name)
    builder.graph.outputs.append(set_tensor_type(output, np.int32, ("batch" if is_batched else 1, words.shape[1])))


def replace_card(model: onnx.ModelProto, card: object) -> None:
    """Overwrite the card that `add_card` added to `model`, in place and without copying the weights."""
    words = encode_card(card)
    constant = next(tensor for tensor in model.graph.initializer if tensor.name == _WORDS_NAME)
    constant.CopyFrom(onnx.numpy_helper.from_array(words, _WORDS_NAME))
    output = next(value for value in model.graph.output if value.name == CARD_NAME)
    output.type.tensor_type.shape.dim[1].dim_value = words.shape[1]
