import gc
import weakref

import numpy as np
import onnx
import pytest
from onnx import parser

from export.graph.builder import GraphBuilder, get_array, set_tensor_type
from export.graph.card_output import add_card, replace_card
from export.graph.hashing import serialize_and_hash
from export.graph.image_input import add_image_input
from sdk.models.card import encode_card
from sdk.models.classifier import Normalisation
from sdk.runtimes.onnxruntime.session import create_cpu_session

BRANCHING_MODEL = """<ir_version: 10, opset_import: ["": 18, "local": 1]>
branching (float[2] x, bool condition) => (float[2] y) <float[2] weight = {2, 3}> {
    logits = Mul(x, weight)
    unused = Neg(x)
    y = If(condition) <
        then_branch = positive () => (float[2] card) { card = Identity(logits) },
        else_branch = negative () => (float[2] negated) { negated = local.Negate(logits) }
    >
}
<domain: "local", opset_import: ["": 18]>
Negate (value) => (result) { result = Neg(value) }"""

TWO_PATH_MODEL = """<ir_version: 8, opset_import: ["": 18]>
two_paths (float[1, 3, 2, 2] x) => (float[1, 3, 2, 2] y) {
    weight = Constant <value = float[1] {2}> ()
    alias = Identity(weight)
    right = Mul(x, alias)
    mul = Add(x, weight)
    y = Sub(mul, right)
}"""


def run_branching_model(model, condition):
    feed = {"x": np.array([1, 2], np.float32), "condition": np.array(condition)}
    return create_cpu_session(model.SerializeToString()).run(None, feed)


def test_reserve_name_renames_tensors_in_subgraphs():
    builder = GraphBuilder(parser.parse_model(BRANCHING_MODEL))
    builder.reserve_name("card")
    logits = builder.add_node("Abs", builder.graph.outputs[0], output_name=builder.reserve_name("logits"))
    builder.graph.outputs.append(set_tensor_type(logits, np.float32, [2]))
    model = builder.to_proto()

    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_array_equal(run_branching_model(model, True), [[2, 6], [2, 6]])
    np.testing.assert_array_equal(run_branching_model(model, False), [[-2, -6], [2, 6]])
    assert [node.op_type for node in model.graph.node] == ["Mul", "If", "Abs"]


def test_to_proto_removes_metadata_at_every_level():
    model = parser.parse_model(BRANCHING_MODEL)
    graph = model.graph
    branch = graph.node[-1].attribute[0].g
    function = model.functions[0]
    messages = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for message in (*messages, branch, *branch.node, *branch.output, function, *function.node):
        message.doc_string = "private/model.py"
        message.metadata_props.add(key="stack_trace", value="private/model.py")
    assert b"private" not in GraphBuilder(model).to_proto().SerializeToString()


def test_builder_releases_weights_without_garbage_collection():
    gc.disable()
    try:
        builder = GraphBuilder(parser.parse_model(BRANCHING_MODEL))
        weight = weakref.ref(get_array(builder.find_value("weight")))
        assert weight() is not None
        del builder
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("new_card", [{}, {"labels": str(list(range(200)))}], ids=["shorter", "longer"])
def test_replace_card_keeps_model_valid(new_card):
    builder = GraphBuilder(parser.parse_model(BRANCHING_MODEL))
    add_card(builder, {"labels": "cat and dog"})
    model = builder.to_proto()
    replace_card(model, new_card)
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_array_equal(run_branching_model(model, True)[1], encode_card(new_card))


def test_serialize_and_hash_matches_release_0_2_0():
    model = parser.parse_model(TWO_PATH_MODEL)
    for node in model.graph.node:
        node.ClearField("domain")  # PyTorch's exporters leave the default domain unset.
    builder = GraphBuilder(model)
    add_image_input(builder, (2, 2), Normalisation(bgr=True))
    assert serialize_and_hash(builder)[1] == "cb0fcd68e254caf3eb041d77b682a632"
