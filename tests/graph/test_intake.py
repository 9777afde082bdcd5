import itertools
import os
from contextlib import suppress

import numpy as np
import onnx
import pytest
from helpers import load, ops, parse
from onnx import helper

from qsurgeon.errors import CheckFailed, Refused
from qsurgeon.graph.intake import channels_first, intake
from qsurgeon.graph.ir import ints, scalar
from qsurgeon.graph.ops import gates
from qsurgeon.graph.spelling import arithmetic

TF2ONNX = 'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"'


def conv(shape="1,3,8,8", kind="float"):
    weight = (
        np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float16 if kind == "float16" else "f")
    )
    return parse(f"g ({kind}[{shape}] x) => ({kind}[] y) {{ y = Conv(x, w) }}", w=weight)


def test_a_symbolic_batch_is_pinned_and_a_fixed_one_kept():
    pinned = intake(conv("n,3,8,8"))
    assert pinned.model.body.shape("y") == (1, 4, 6, 6)
    assert "pinned to 1" in pinned.notes[0]
    assert intake(conv("2,3,8,8")).model.body.shape("y") == (2, 4, 6, 6)


def test_open_sizes_are_asked_for():
    with pytest.raises(Refused, match=r"'x'.*\[\?, 3, \?, \?\].*--input-shape"):
        intake(conv("n,3,h,w"))
    assert intake(conv("n,3,h,w"), (1, 3, 5, 7)).model.body.shape("y") == (1, 4, 3, 5)


def test_a_dummy_shape_is_overridden_and_a_wrong_one_refused():
    assert intake(conv("10,3,32,32"), {"x": (1, 3, 5, 7)}).model.body.shape("y") == (1, 4, 3, 5)
    for shape, message in (((3, 8, 8), "cannot be"), ({"xx": (1, 3, 8, 8)}, "Did you mean 'x'")):
        with pytest.raises(Refused, match=message):
            intake(conv(), shape)
    for shape in ((1, 5, 8, 8), (1, 3, 1, 1)):
        with pytest.raises(Refused, match="Conv"):
            intake(conv(), shape)


def test_sizes_past_the_limit_are_refused_before_they_take_memory(tmp_path):
    with pytest.raises(Refused, match=r"'x' \[1, 3, 64000, 64000\] takes 45.8 GiB. The limit is 2 GiB"):
        intake(conv(), (1, 3, 64000, 64000))
    with pytest.raises(Refused, match=r"'c'.*The limit is 2 GiB"):
        load("g (float[1] x) => (float[] y) { c = ConstantOfShape(s) y = Add(x, c) }", s=ints(10**5, 10**5))
    path = tmp_path / "m.onnx"
    onnx.save(proto := conv(), path, save_as_external_data=True, location="m.data", size_threshold=0)
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == "length").value = str(
        2**31
    )
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(Refused, match="with its weights takes"):
        intake(path)
    os.truncate(path, 2**31)  # sparse, so it takes no room
    with pytest.raises(Refused, match=r"m\.onnx' takes 2.0 GiB"):
        intake(path)


def test_float16_is_widened_throughout_or_inside_casts():
    inside = "g (float[1,8] x) => (float[] y) { h = Cast<to=10>(x) t = Tanh(h) y = Cast<to=1>(t) }"
    for proto, expected in ((conv(kind="float16"), ["Conv"]), (parse(inside), ["Tanh"])):
        result = intake(proto)
        body = result.model.body
        assert ops(body) == expected
        assert {body.types[name].dtype.name for name in body.activations()} == {"float32"}
        assert "float16" in result.notes[0]


def test_external_weights_are_found_beside_the_model(tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    onnx.save(conv(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    assert intake("model/m.onnx").model.body.shape("y") == (1, 4, 6, 6)
    with pytest.raises(Refused, match="path instead"):
        intake(onnx.load(folder / "m.onnx", load_external_data=False))
    (folder / "m.data").rename(tmp_path / "m.data")
    with pytest.raises(Refused, match=r"m\.data', which is missing"):
        intake("model/m.onnx")


def test_weights_outside_the_models_folder_are_refused(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(
        proto := conv(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    proto.graph.initializer[0].external_data[0].value = "../m.data"
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(Refused, match="outside the model's folder"):
        intake(folder / "m.onnx")
    (folder / "m.onnx").write_bytes((tmp_path / "m.onnx").read_bytes())
    (folder / "m.data").symlink_to(tmp_path / "m.data")
    with pytest.raises(Refused, match="outside the model's folder"):
        intake(folder / "m.onnx")


@pytest.mark.parametrize(
    ("opset", "node", "op"),
    [
        (9, 'y = Upsample<mode="nearest">(x, twice)', "Resize"),
        (9, 'y = Upsample<mode="linear">(x, twice)', "Resize"),
        (10, 'y = Resize<mode="nearest">(x, twice)', "Resize"),
        (10, 'y = Resize<mode="linear">(x, twice)', "Resize"),
        (9, "y = Upsample(x, uneven)", "Resize"),
        (10, "y = Resize(x, fewer)", "Resize"),
        (11, f"y = Resize<{TF2ONNX}>(x, twice, uneven)", "Resize"),
        (10, "y = Clip<min=0.2, max=0.6>(x)", "Clip"),
        (10, "y = Pad<pads=[0,0,1,1,0,0,2,2], value=1.5>(x)", "Pad"),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)", "Slice"),
        (11, "y = Softmax<axis=1>(x)", "Softmax"),
        (11, "y = ReduceMean<axes=[-1]>(x)", "ReduceMean"),
    ],
)
def test_old_opsets_with_weights_listed_as_inputs(opset, node, op):
    scales = {"twice": np.array([1.0, 1, 2, 2]), "uneven": np.array([1.0, 1, 3, 1.5])}
    scales["fewer"] = np.array([1.0, 1, 0.75, 0.6])
    proto = parse(f"g (float[1,2,4,4] x) => (float[] y) {{ {node} }}", opset, **scales)
    proto.ir_version = 3
    proto.graph.input.extend(helper.make_tensor_value_info(name, 1, [4]) for name in scales)
    before = proto.SerializeToString()
    body = intake(proto).model.body
    assert op in ops(body)
    assert body.inputs == ["x"]
    assert proto.SerializeToString() == before


def test_the_newest_opset_that_onnx_writes_is_read():
    assert ops(intake(helper.make_model(conv().graph)).model.body) == ["Conv"]


def test_a_quantized_model_is_refused():
    text = "g (float[1,8] x) => (float[] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }"
    with pytest.raises(Refused, match="already quantized"):
        load(text, s=scalar(0.1))


def test_broken_files_are_refused(tmp_path):
    whole = conv().SerializeToString()
    for content in (b"", b"not a model", whole[: len(whole) // 2]):
        (path := tmp_path / "m.onnx").write_bytes(content)
        with pytest.raises(Refused, match=r"m\.onnx"):
            intake(path)


def test_a_flipped_bit_anywhere_is_refused_or_harmless(tmp_path):
    whole = parse(
        "g (float[1,2] x) => (float[] y) { a = Add(x, w) y = Softmax<axis=1>(a) }", 13, w=(2,)
    ).SerializeToString()
    for place, bit in itertools.product(range(len(whole)), (1, 128)):
        (path := tmp_path / "m.onnx").write_bytes(
            whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :]
        )
        with suppress(Refused):
            assert intake(path).model.body.outputs


def test_weights_that_are_not_finite_are_named():
    with pytest.raises(Refused, match="'w' of MatMul 'y' hold NaN"):
        load("g (float[1,2] x) => (float[] y) { y = MatMul(x, w) }", w=np.array([[1.0], [np.nan]]))


BRANCH = """If(yes) <then_branch = a () => (float[] t) {{ t = {}(x) }},
    else_branch = b () => (float[] t) {{ t = Neg(x) }}>"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"u = {BRANCH.format('Relu')} v = {BRANCH.format('Tanh')} y = Add(u, v)", ["Relu", "Tanh", "Add"]),
        ("s = SplitToSequence<axis=1>(x, three) u = SequenceAt(s, last) y = Relu(u)", ["Split", "Relu"]),
        (
            "s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(s)",
            ["Split", "Concat"],
        ),
        (
            """e = SequenceEmpty() t = Tanh(x) s = SequenceInsert(e, x) u = SequenceInsert(s, t, last)
            y = ConcatFromSequence<axis=1>(u)""",
            ["Tanh", "Concat"],
        ),
    ],
)
def test_fixed_branches_and_sequences_become_plain_nodes(body, expected):
    numbers = {"yes": np.array(True), "three": np.array(3), "last": np.array(-1)}
    assert ops(load(f"g (float[1,4,5] x) => (float[] y) {{ {body} }}", **numbers).body) == expected


@pytest.mark.parametrize("last", ["n = ArgMax<keepdims=0>(x) y = SequenceAt(s, n)", "y = Identity(s)"])
def test_a_sequence_that_cannot_be_resolved_is_refused(last):
    with pytest.raises(Refused, match=r"'y' (is|uses) a sequence"):
        load(f"g (float[4] x) => (float[] y) {{ s = SplitToSequence(x) {last} }}")


def test_an_output_sliced_from_a_concat_leaves_the_concat_whole():
    text = """g (float[1,4] x) => (float[] y, float[] z) { u, v = Split<axis=1, num_outputs=2>(x)
        c = Concat<axis=1>(v, u) y = Slice(c, start, end, axis) z = Tanh(c) }"""
    body = load(text, start=ints(0), end=ints(2), axis=ints(1)).body
    assert ops(body) == ["Split", "Identity", "Concat", "Tanh"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = my.Op(x) y = other.Op(a)", r"(?s)my\.Op 'a'.*other\.Op 'y'"),
        ("y = Add(x, missing)", "'missing'"),
        ("z = Relu(x)", "'y'"),
        ("a = Add(x, y) y = Relu(a)", "depends on itself"),
        ("y = Relu(x) y = Tanh(x)", "'y'"),
    ],
)
@pytest.mark.parametrize("opset", [13, 20])
def test_broken_graphs_are_refused(body, message, opset):
    with pytest.raises(Refused, match=message):
        load(f"g (float[1,8] x) => (float[] y) {{ {body} }}", opset)


def test_nodes_out_of_order_are_sorted():
    assert ops(load("g (float[1,8] x) => (float[] y) { y = Relu(a) a = Tanh(x) }", 13).body) == [
        "Tanh",
        "Relu",
    ]


def test_a_wrong_respelling_is_caught(monkeypatch):
    monkeypatch.setitem(arithmetic.COMPOSITE, "Mish", arithmetic.COMPOSITE["HardSwish"])
    with pytest.raises(CheckFailed, match="Intake"):
        load("g (float[1,8] x) => (float[] y) { y = Mish(x) }")


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("s = Sigmoid(x) y = Mul(s, x)", "silu"),
        ("y = HardSwish(x)", "hardswish"),
        ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)", "hardswish"),
        ("a = Add(three, x) c = Clip(a, zero, six) d = Div(c, six) y = Mul(d, x)", "hardswish"),
        ("s = Softplus(x) t = Tanh(s) y = Mul(x, t)", "mish"),
    ],
)
def test_gates_have_one_spelling(body, kind):
    numbers = {"zero": scalar(0), "three": scalar(3), "six": scalar(6)}
    model = load(f"g (float[1,8] x) => (float[] y) {{ {body} }}", **numbers)
    assert [gate.kind for gate in gates(model.body)] == [kind]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Conv(x, w) y = BatchNormalization(c, v, v, v, v)", ["Conv"]),
        ("p = Pad(x, sides) y = Conv(p, w)", ["Conv"]),
        ("p = Pad(x, sides) y = MaxPool<kernel_shape=[2,2]>(p)", ["Pad", "MaxPool"]),
        ("y = AveragePool<kernel_shape=[5,5]>(x)", ["ReduceMean"]),
        ("y, unused = MaxPool<kernel_shape=[2,2]>(x)", ["MaxPool"]),
        ("d = Div(x, root) e = Erf(d) a = Add(e, unit) m = Mul(x, a) y = Mul(m, half)", ["Gelu"]),
        ("s = Shape(x) r = Reshape(x, s) d = Dropout(r) y = Relu(d)", ["Relu"]),
        ("p = Pad(x, sides, lowest) y = MaxPool<kernel_shape=[2,2]>(p)", ["MaxPool"]),
        ("n = Size(x) f = Cast<to=1>(n) y = Div(x, f)", ["Mul"]),
        ("y = ScatterND(x, where, patch)", ["Slice", "Reshape", "Concat"]),
        ("y = ScatterND(x, again, patch)", ["ScatterND"]),
    ],
)
def test_respelling(body, expected):
    numbers = {"root": scalar(2**0.5), "unit": scalar(1), "half": scalar(0.5), "v": np.full(4, 0.7)}
    places = {
        "lowest": scalar(-1e9),
        "sides": ints(0, 0, 1, 1, 0, 0, 1, 1),
        "where": np.array([[0, 2], [0, 3]]),
        "again": np.array([[0, 2], [0, 2]]),
    }
    text = f"g (float[1,4,5,5] x) => (float[] y) {{ {body} }}"
    assert ops(load(text, w=(4, 4, 3, 3), patch=(2, 5, 5), **numbers, **places).body) == expected


@pytest.mark.parametrize(
    ("body", "first"), [("y = Conv(x, w)", True), ("t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w)", False)]
)
def test_the_layout_of_an_input_follows_from_its_use(body, first):
    model = load(f"g (float[1,3,3,3] x) => (float[] y) {{ {body} }}", w=(2, 3, 1, 1))
    assert channels_first(model.body, "x") == first
