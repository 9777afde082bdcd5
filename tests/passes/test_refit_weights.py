import numpy as np
import pytest
from helpers import load
from hypothesis import given, settings
from networks import after, chains, int8_error, network

from qsurgeon.graph.grids import weight_scales
from qsurgeon.graph.layers import layers
from qsurgeon.passes import ClipRanges, DetachDecode, EqualizeChannels, RefitWeights, WidenChannels
from qsurgeon.tflite.convert import convert

REPAIR = DetachDecode(), EqualizeChannels(), ClipRanges(), WidenChannels(), RefitWeights()


@settings(max_examples=15)
@given(chains)
def test_the_whole_repair_is_never_clearly_worse_than_none(steps):
    model = network(steps)
    assert int8_error(model, after(model, *REPAIR)[0]) < 1.2 * int8_error(model, model)


def test_the_same_inputs_give_the_same_bytes():
    model = network(["silu", "depthwise", "relu", "excite"])
    assert convert(after(model, *REPAIR)[0]) == convert(after(model, *REPAIR)[0])


def test_reduces_the_real_int8_error():
    # Inputs with a large mean turn the weights' rounding error into a bias.
    model = load(
        "g (float[1,4,8,8] x) => (float[] y) { t = Conv(x, w, b)  y = Conv(t, w2, b2) }",
        w=(64, 4, 1, 1),
        b=np.full(64, 20.0),
        w2=(weight := np.random.default_rng(0).normal(size=(4, 64, 1, 1))),
        b2=-20 * weight.sum((1, 2, 3)),
    )
    assert int8_error(model, after(model, RefitWeights())[0]) < 0.5 * int8_error(model, model)


@pytest.mark.parametrize("per_channel", [True, False])
def test_weights_end_on_the_grid_that_the_converter_will_choose(per_channel):
    model = network(["relu", "depthwise", "grouped", "upconv", "tokens"])
    for layer in layers(after(model, RefitWeights(), per_channel=per_channel)[0].body):
        steps = layer.weight / weight_scales(layer.weight, layer.bias, 1.0, per_channel)[:, None, None]
        np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)


def test_declines_when_no_sample_can_be_held_back():
    model = network(["relu"])
    same, outcome = after(model, RefitWeights(), count=3)
    assert same.body.nodes() == model.body.nodes()
    assert "at least 4 samples" in outcome.declined[0][1]
