import numpy as np
import pytest
from helpers import load, samples_for
from networks import ACTIVATIONS, BLOCKS, network

from qsurgeon.fitting.gradient import backward, seed_name
from qsurgeon.fitting.heads import find_heads, importance
from qsurgeon.fitting.patches import Patches
from qsurgeon.fitting.regression import Rows, fit
from qsurgeon.graph.layers import layers
from qsurgeon.graph.runtime import Session


@pytest.mark.parametrize("step", [*ACTIVATIONS, *BLOCKS])
def test_gradients_match_finite_differences(step):
    model = network([step], unevenness=2)
    body, (sample, direction) = model.body, samples_for(model, 2)
    seed = np.random.default_rng(1).normal(size=body.shape("y")).astype(np.float32)
    graph, gradients = backward(body, ["y"])
    values = Session(body, body.activations())(sample)
    (found,) = Session(graph, [gradients["x"]])(values | {seed_name("y"): seed}).values()
    ahead, behind = (
        Session(body)({"x": sample["x"] + np.float32(h) * direction["x"]})["y"] for h in (3e-4, -3e-4)
    )
    assert np.vdot(found, direction["x"]) == pytest.approx(
        np.vdot(seed, ahead - behind) / 6e-4, rel=0.03, abs=0.1
    )


@pytest.mark.parametrize("step", ["padded", "depthwise", "grouped", "upconv", "tokens"])
def test_patches_times_weights_are_the_layer(step):
    model = network([step])
    values = Session(model.body, model.body.activations())(samples_for(model, 1)[0])
    for layer in layers(model.body):
        patches = Patches(model.body, layer)
        positions = np.arange(patches.positions)
        rows = patches.inputs(values[layer.node.inputs[0]], positions, 0).reshape(
            layer.groups, -1, len(positions)
        )
        found = (layer.weight.reshape(layer.groups, -1, rows.shape[1]) @ rows).reshape(-1, len(positions))
        expected = patches.outputs(values[layer.node.output], positions)
        np.testing.assert_allclose(found + layer.bias[:, None], expected, atol=1e-3)


def rows_of(inputs, targets):
    bounds = np.full((2, 1, 1, 1), np.inf, np.float32)
    return Rows(inputs.astype(np.float32), targets.astype(np.float32), -bounds[0], bounds[1])


def test_error_feedback_beats_nearest_rounding_on_correlated_inputs():
    random = np.random.default_rng(0)
    weight, bias = random.normal(size=(1, 4, 48)).astype(np.float32), np.zeros((1, 4, 1), np.float32)
    inputs = random.normal(size=(48, 6)) @ random.normal(size=(2, 1, 6, 2000))
    rows, held = (rows_of(x, weight @ x) for x in inputs)

    def steps_of(values):
        return np.abs(values).max(2, keepdims=True) / 127

    fitted, shifted, method = fit(weight, bias, rows, held, steps_of)
    nearest = np.rint(weight / steps_of(weight)) * steps_of(weight)
    assert method == "refitted"
    assert held.error(fitted, shifted) < held.error(nearest, bias) / 4


def test_a_change_that_does_not_hold_on_other_rows_is_dropped():
    random = np.random.default_rng(0)
    weight, bias = random.normal(size=(1, 4, 8)).astype(np.float32), np.zeros((1, 4, 1), np.float32)
    first, second = random.normal(size=(2, 1, 8, 500))
    rows, held = rows_of(first, 2 * weight @ first + 1), rows_of(second, weight @ second)
    assert fit(weight, bias, rows, held, None)[2] == "unchanged"


def test_boxes_matter_where_the_score_is_high():
    model = load(
        """g (float[1,4,8,8] x) => (float[] y) {
            box = Conv(x, w)  logit = Conv(x, w2)  score = Sigmoid(logit)
            y = Concat<axis=1>(box, score) }""",
        w=(4, 4, 1, 1),
        w2=(1, 4, 1, 1),
    )
    logit = np.full((1, 1, 8, 8), -7, np.float32)
    logit[..., 2, 3] = 1
    costs = importance(find_heads(model), {"box": samples_for(model, 1)[0]["x"], "logit": logit})
    for cost in costs.values():
        assert cost[..., 2, 3].sum() > 0.99 * cost.sum()
