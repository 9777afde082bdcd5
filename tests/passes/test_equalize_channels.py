import numpy as np
import pytest
from helpers import assert_same_outputs, load, ops
from hypothesis import given
from networks import after, chains, int8_error, network

from qsurgeon.graph.grids import constant_grid, grid_owners
from qsurgeon.graph.ops import gates
from qsurgeon.passes import ClipRanges, DetachDecode, EqualizeChannels
from qsurgeon.tflite.convert import convert
from qsurgeon.tflite.run import operator_counts

FREELY = EqualizeChannels(latency=10)


@given(chains)
def test_keeps_the_float_outputs_and_leaves_every_range(steps):
    model = network(steps, outputs=("y", "t"))
    equal, _ = after(model, FREELY, count=4)
    assert_same_outputs(model, equal)
    assert set(grid_owners(equal.body).values()) <= equal.ranges.keys()


@given(chains)
def test_keeps_the_float_outputs_behind_a_tail_with_per_tensor_weights(steps):
    model = network(steps)
    assert_same_outputs(model, after(model, DetachDecode(), FREELY, count=4, per_channel=False)[0])


@pytest.mark.parametrize(
    "steps",
    [
        ["silu"],
        ["hardswish"],
        ["mish"],
        ["relu"],
        ["leaky"],
        ["linear"],
        ["relu", "maxpool", "resample"],
        ["silu", "shuffle", "shuffle", "shuffle"],
    ],
    ids="-".join,
)
def test_uneven_channels_are_repaired_in_real_int8(steps):
    model = network(steps, unevenness=100)
    assert int8_error(model, after(model, FREELY)[0]) < int8_error(model, model) / 3


def test_serves_per_tensor_weights():
    model = network(["relu", "depthwise", "relu"], unevenness=100)
    equal, _ = after(model, FREELY, per_channel=False)
    assert int8_error(model, equal, "int8-per-tensor") < int8_error(model, model, "int8-per-tensor") / 3


def test_unlike_branches_of_a_concat_are_balanced():
    model = load(
        """g (float[1,4,8,8] x) => (float[] y) {
            a = Conv(x, wa)  b = Conv(x, wb)  j = Concat<axis=1>(a, b)  y = Conv(j, w) }""",
        wa=np.eye(4).reshape(4, 4, 1, 1) * 500,
        wb=(4, 4, 1, 1),
        w=np.array([0.002] * 4 + [1] * 4).reshape(1, 8, 1, 1)
        * np.random.default_rng(0).normal(size=(2, 8, 1, 1)),
    )
    assert int8_error(model, after(model, FREELY)[0]) < 0.04 < 0.3 < int8_error(model, model)


def test_silu_gets_one_mul_whose_constant_is_exact_in_int8():
    model = network(["silu"])
    equal, _ = after(model, FREELY)
    (gate,) = gates(equal.body)
    assert [node.op for node in gate.nodes] == ["Mul", "Sigmoid"]
    scale = equal.body.with_constant(gate.nodes[0])[1]
    grid = constant_grid(scale)
    np.testing.assert_allclose(grid.dequantize(grid.quantize(scale)), scale, rtol=1e-5)


def test_no_mul_is_added_without_latency_to_pay_for_it():
    model = network(["silu"])
    equal, outcome = after(model, EqualizeChannels(latency=0))
    assert ops(equal.body) == ops(model.body)
    assert "latency" in outcome.declined[0][1]


def test_relu6_is_rescaled_at_no_cost_in_int8():
    model = network(["relu6"], unevenness=0.01)
    equal, _ = after(model, FREELY, ClipRanges())
    assert "Min" in ops(equal.body)
    assert "MINIMUM" not in operator_counts(convert(equal))
    assert int8_error(model, equal) < int8_error(model, model) / 3


def test_a_large_offset_is_absorbed():
    model = load(
        "g (float[1,4,8,8] x) => (float[] y) { t = Conv(x, w, b)  y = Conv(t, w2, b2) }",
        w=(4, 4, 1, 1),
        b=np.full(4, 200.0),
        w2=np.eye(4).reshape(4, 4, 1, 1),
        b2=np.full(4, -200.0),
    )
    assert int8_error(model, after(model, FREELY)[0]) < int8_error(model, model) / 5


def test_says_what_stops_a_scale():
    _, outcome = after(network(["tanh"]), FREELY)
    assert [reason for _, reason in outcome.declined] == ["a scale cannot pass through Tanh"]


def test_a_negative_budget_is_refused():
    with pytest.raises(ValueError, match="latency"):
        EqualizeChannels(latency=-1)
