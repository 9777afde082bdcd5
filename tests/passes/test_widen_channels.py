import numpy as np
import pytest
from helpers import assert_same_outputs, load, ops
from hypothesis import given
from hypothesis import strategies as st
from networks import after, chains, int8_error, network

from qsurgeon.fitting.heads import find_heads
from qsurgeon.fitting.latency import total_time
from qsurgeon.fitting.widening import FIXED, repeat, strands
from qsurgeon.graph.layers import layers
from qsurgeon.passes import ClipRanges, DetachDecode, WidenChannels


@given(chains, st.integers(0, 9))
def test_any_copies_without_dither_keep_the_float_outputs(steps, seed):
    model, _ = after(network(steps), DetachDecode())
    ids, wide = strands(model.body), model.copy()
    copies = np.random.default_rng(seed).integers(1, 4, 1 + max(n.max() for n in ids.values()))
    copies[FIXED] = 1
    repeat(wide, ids, copies, dict.fromkeys(ids, 0.0))
    assert total_time(wide.body) > total_time(model.body) or copies[ids["y/nchw"]].max() == 1
    assert_same_outputs(model, wide)


@pytest.mark.parametrize("steps", [["relu"], ["linear"], ["relu", "maxpool"]], ids="-".join)
def test_copies_reduce_the_real_int8_error(steps):
    model = network(steps, unevenness=100)
    plain, _ = after(model, DetachDecode(), ClipRanges())
    wide, outcome = after(model, DetachDecode(), ClipRanges(), WidenChannels(latency=2))
    assert "8 channels to" in outcome.matched[0]
    assert int8_error(model, wide) < 0.6 * int8_error(model, plain)
    assert "Conv" not in ops(wide.tail)


def test_a_healthy_model_is_left_alone():
    assert not after(network(["relu"], unevenness=1), WidenChannels(latency=1))[1].matched


def test_keeps_to_its_budget():
    model = network(["relu"], unevenness=100)
    assert 1 < total_time(after(model, WidenChannels(latency=1.5))[0].body) / total_time(model.body) <= 2.5
    same, outcome = after(model, WidenChannels(latency=0))
    assert same.body.nodes() == model.body.nodes()
    assert "latency" in outcome.declined[0][1]


def test_a_layer_that_is_quick_but_large_does_not_double_the_file():
    model = load(
        """g (float[1,3,96,96] x) => (float[] y) {
            z = Conv(x, w)  r = Relu(z)  m = GlobalAveragePool(r)  h = Conv(m, up)  y = Conv(h, down) }""",
        w=(16, 3, 5, 5),
        up=np.random.default_rng(0).normal(size=(256, 16, 1, 1))
        * np.geomspace(1, 1e3, 256)[:, None, None, None],
        down=np.random.default_rng(1).normal(size=(64, 256, 1, 1)) / np.geomspace(1, 1e3, 256)[:, None, None],
    )
    wide = after(model, WidenChannels(latency=0.1))[0]
    before, now = (sum(layer.weight.size for layer in layers(m.body)) for m in (model, wide))
    assert before < now <= 1.25 * before


@pytest.mark.parametrize("counts", [[1, 3, 2, 1], [2, 2, 2, 2]], ids=["uneven", "even"])
def test_a_copy_in_a_head_is_judged_as_its_original(counts):
    model = load(
        """g (float[1,3,8,8] x) => (float[] y) {
            head = Conv(x, w)  scaled = Mul(head, k)
            box, logit = Split<axis=1, num_outputs=2>(scaled)  score = Sigmoid(logit)
            y = Concat<axis=1>(box, score) }""",
        w=(4, 3, 1, 1),
        k=np.float32([2, 3, 4, 5]).reshape(4, 1, 1),
    )
    model, _ = after(model, DetachDecode())
    (narrow,), ids = find_heads(model), strands(model.body)
    copies = np.ones(1 + max(n.max() for n in ids.values()), int)
    copies[ids[narrow.name]] = counts
    repeat(model, ids, copies, dict.fromkeys(ids, 0.0))
    (wide,) = find_heads(model)
    assert wide.squashed.tolist() == np.repeat([False, False, True, True], counts).tolist()
    assert wide.gain == pytest.approx(narrow.gain.repeat(counts))
