"""Unlike values under one scale, through `apply`."""

import numpy as np
import pytest
from heads import BOXES, CELLS, HEIGHT, WIDTH, head, in_place
from helpers import ops, parse

import qsurgeon
from qsurgeon.graph.ir import ints, scalar
from qsurgeon.graph.proto import to_proto
from qsurgeon.graph.runtime import Session

IMAGES = np.random.default_rng(0).normal(size=(8, 3, HEIGHT, WIDTH)).astype(np.float32)
CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
BY_MATRIX = """s = Sigmoid(raw4) px = Mul(s, size) scores = Sigmoid(raw3) j = Concat<axis=1>(px, scores)
    t = Transpose<perm=[0,2,1]>(j) xywh, rest = Split<axis=2>(t, cut) xyxy = MatMul(xywh, corners)
    k = Concat<axis=2>(xyxy, rest) y = Transpose<perm=[0,2,1]>(k)"""
HEADS = {
    "scores": (lambda: head("plain"), [4, 5, 6]),
    "visibility": (lambda: head("pose"), [9, 12]),
    "coefficients": (lambda: head("masks", ", float[1,6,8,12] c6"), list(range(4, 13))),
    "angle": (lambda: head("rotated"), [4]),
    "in place": (in_place, [4, 5, 6]),
    "corners by a matrix": (lambda: head(BY_MATRIX, cut=ints(4, 3), corners=CORNERS), [4, 5, 6]),
}


def errors(recipe, proto, feeds):
    """The mean error of each channel of `y`."""
    result = qsurgeon.apply(recipe, proto, calib=feeds, score=False)
    return np.abs(result.run(feeds[0])["y"] - Session(proto)(feeds[0])["y"]).mean((0, 2))


@pytest.mark.parametrize("name", HEADS)
def test_small_values_beside_pixels_survive_the_default_recipe(name):
    make, small = HEADS[name]
    proto, feeds = to_proto(make().body), [{"x": image[None]} for image in IMAGES]
    plain, repaired = (errors(recipe, proto, feeds)[small] for recipe in ("none", "default"))
    assert repaired.max() < 0.025 < 0.06 < plain.min()


def test_an_input_that_only_the_decode_reads_does_not_hold_it_in_int8():
    text = """g (float[1,3,64,96] x, float[1,1] zoom) => (float[] y) {
        c = Conv<strides=[8,8]>(x, w) s = Sigmoid(c) r = Reshape(s, flat) px = Mul(r, size)
        j = Concat<axis=1>(px, r) y = Div(j, zoom) }"""
    proto = parse(text, w=(2, 3, 2, 2), flat=ints(1, 2, CELLS), size=scalar(640))
    feeds = [{"x": image[None], "zoom": np.full((1, 1), 1 + i / 8, "f")} for i, image in enumerate(IMAGES)]
    assert errors("default", proto, feeds)[2:].max() < 0.01


@pytest.mark.parametrize("recipe", ["none", "default"])
def test_a_scatter_with_computed_indices_is_slices_unless_they_overlap_or_depend_on_the_data(recipe):
    def scatter(indices):
        decode = f"""{indices} u = Sigmoid(raw2) column = Reshape(places, pairs) batch = Mul(column, nought)
            at = Concat<axis=2>(batch, column) y = ScatterND(raw4, at, u)"""
        numbers = {"nought": np.array(0), "unit": np.array(1), "pairs": ints(1, 2, 1)}
        proto = to_proto(head(decode, **numbers).body)
        return ops(qsurgeon.apply(recipe, proto, calib=IMAGES, score=False).model.tail)

    counted = "dims = Shape(raw2) n = Gather(dims, unit) places = Range(nought, n, unit)"
    assert "ScatterND" not in scatter(counted)
    assert "ScatterND" in scatter(counted.replace("places", "some") + " places = Mul(some, nought)")
    assert "ScatterND" in scatter("top = ArgMax<axis=2>(raw2) places = Min(top, unit)")


@pytest.mark.parametrize("recipe", ["none", "default"])
def test_class_ids_stay_whole_and_nms_may_find_nothing(recipe, tmp_path):
    decode = f"""{BOXES} best, at = TopK(scores, k) ids = Cast<to=1>(at) y = Concat<axis=1>(best, ids)
        t = Transpose<perm=[0,2,1]>(boxes) kept = NonMaxSuppression(t, scores, k, half, pi)"""
    proto = to_proto(head(decode, ", int64[a,3] kept", k=ints(5), half=scalar(0.5)).body)
    found = qsurgeon.apply(recipe, proto, calib=IMAGES, output=tmp_path).run(IMAGES[:1])
    assert found["kept"].shape == (0, 3)
    assert found["y"][0, :3].min() > 0.5
    assert all(len(set(row) & set(range(CELLS))) == 5 for row in found["y"][0, 3:].tolist())
