import json

import cv2
import numpy as np
import pytest
from helpers import load, samples_for

from qsurgeon.demo_data import shapes
from qsurgeon.fitting.attention import Attention
from qsurgeon.graph.ir import ints
from qsurgeon.graph.layers import layers
from qsurgeon.graph.runtime import noise
from qsurgeon.training.augment import Augmenter
from qsurgeon.training.lesson import Lesson
from qsurgeon.training.weights import Weights


@pytest.mark.parametrize("kind", ["float[1,3,20,28]", "float[1,1,20,28]", "uint8[1,20,28,3]", "float[2,5]"])
def test_made_up_samples_are_new_repeatable_and_in_range(kind):
    body = load(f"g ({kind} x) => (float[] y) {{ a = Cast<to=1>(x) y = Neg(a) }}").body
    samples = [noise(body, seed) for seed in range(4)]
    known, augmenter = (
        np.stack([sample["x"] for sample in samples]),
        Augmenter(body, samples, Attention.even(4)),
    )
    drawn = np.stack([augmenter.draw((seed,), body)["x"] for seed in range(12)])
    assert (drawn.shape[1:], drawn.dtype) == (known.shape[1:], known.dtype)
    assert known.min() - 1e-6 <= drawn.min() and drawn.max() <= known.max() + 1e-6
    assert len(np.unique(drawn, axis=0)) > 8
    assert np.array_equal(augmenter.draw((3,), body)["x"], drawn[3])


@pytest.mark.parametrize(
    ("middle", "constant", "size"),
    [
        ("a = Resize(z, , , c)", ints(1, 2, 160, 100), (256, 200)),
        ("a = Add(z, c)", (1, 1, 80, 50), (320, 200)),
        ("a = Reshape(z, c)", ints(1, 2, 50, 80), (320, 200)),
    ],
)
def test_pictures_are_cropped_only_where_the_graph_takes_any_size(middle, constant, size):
    model = load(
        "g (float[1,3,320,200] x) => (float[] y)"
        f"{{ z = Conv<strides=[4,4]>(x, w) {middle} y = Conv(a, v) }}",
        w=(2, 3, 1, 1), v=(2, 2, 1, 1), c=constant,
    )  # fmt: skip
    assert Lesson.of(model, model, noise(model.body)).cropped().student.shape("x")[2:] == size


def test_a_wide_layer_is_cut_into_parts_that_add_up():
    model = load("g (float[1,150,4,4] x) => (float[] y) { y = Conv(x, w, b) }", w=(3, 150, 3, 3), b=(3,))
    weights = Weights(model.body, samples_for(model, 4))
    (before,), (after,) = layers(model.body), weights.snapshot()
    assert len(weights.blocks) == 3
    np.testing.assert_array_equal(after.weight, before.weight)
    np.testing.assert_allclose(after.bias, before.bias, rtol=1e-6)


def test_drawn_shapes_are_written_with_their_boxes(tmp_path):
    shapes.write_images(tmp_path / "val", [7, 8], tmp_path / "val.json")
    labels, scene = json.loads((tmp_path / "val.json").read_text()), shapes.draw(8)
    picture = cv2.imread(str(tmp_path / "val" / labels["images"][1]["file_name"]), cv2.IMREAD_COLOR_RGB)
    assert np.array_equal(picture, scene.image)
    boxes = np.array([a["bbox"] for a in labels["annotations"] if a["image_id"] == 8])
    np.testing.assert_allclose(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), scene.boxes, rtol=1e-5)
