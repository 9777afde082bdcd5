import numpy as np
import pytest
from heads import BOXES, HEIGHT, WIDTH, head, in_place
from helpers import ops, samples_for
from hypothesis import given
from hypothesis import strategies as st
from rewriting import declined, rewritten

from qsurgeon.data.statistics import observe
from qsurgeon.graph.ir import ints
from qsurgeon.passes.normalize_boxes import NormalizeBoxes
from qsurgeon.passes.split_concat import SplitConcat

XYXY = [WIDTH, HEIGHT] * 2


def multipliers(model):
    (product,) = model.tail.nodes("Mul")
    return model.tail.with_constant(product)[1].ravel().tolist()


def assert_no_pixels(model):
    """Nothing is larger than a coordinate counted in cells."""
    ranges = observe(model.body, model.body.activations(), samples_for(model, 2))
    assert max(span.high for span in ranges.values()) < 24


@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize(
    ("decode", "expected"),
    [
        ("plain", XYXY + [1] * 3),
        ("distances", XYXY + [1] * 3),
        ("pose", XYXY + [1] * 3 + [WIDTH, HEIGHT, 1] * 2),
        ("masks", XYXY + [1] * 9),
        ("rotated", XYXY + [1] * 4),
    ],
)
def test_only_coordinates_are_divided_by_width_and_height(decode, expected, count):
    model = head(decode)
    after, _ = rewritten(NormalizeBoxes(), model, samples_for(model, count))
    assert multipliers(after) == expected
    assert ops(after.body) == ops(model.body)
    assert_no_pixels(after)


def test_a_separate_division_is_folded():
    model = head("divided")
    after, _ = rewritten(NormalizeBoxes(), model)
    assert ops(after.body).count("Mul") == 1
    assert not after.has_tail
    assert_no_pixels(after)


def test_in_place_decode():
    after, _ = rewritten(NormalizeBoxes(), in_place())
    assert multipliers(after) == XYXY + [1] * 3


def test_another_output_keeps_its_name_and_values():
    after, _ = rewritten(NormalizeBoxes(), head("masks", ", float[1,6,8,12] c6"))
    assert after.body.outputs == ("c6", "y/normalized")


def test_a_stride_that_is_part_of_the_weights():
    model = head("y = Add(raw2, centres)", centres=np.linspace(0, 90, 192).reshape(1, 2, 96))
    assert multipliers(rewritten(NormalizeBoxes(), model)[0]) == [WIDTH, HEIGHT]


def test_x_and_y_clipped_together_share_a_divisor():
    after, outcome = rewritten(NormalizeBoxes(), head(BOXES + "y = Clip(boxes, pi, size)"))
    assert multipliers(after) == [WIDTH]
    assert outcome.notes == ["x is divided by 96 and y by 96."]


def test_declines():
    both = head(BOXES + "y = Identity(boxes) z = Tanh(boxes)", ", float[1,4,96] z")
    assert "both in pixels and divided" in declined(NormalizeBoxes(), both)
    assert "come from Exp" in declined(NormalizeBoxes(), head("y = Exp(raw4)"))


def test_scores_alone_are_not_a_site():
    assert declined(NormalizeBoxes(), head("y = Sigmoid(raw4)")) == ""


@pytest.mark.parametrize("decode", ["distances", "pose"])
def test_it_follows_split_concat(decode):
    after, _ = rewritten(NormalizeBoxes(), rewritten(SplitConcat(), head(decode))[0])
    assert_no_pixels(after)


STEPS = ["Add(#, pi)", "Sub(size, #)", "Relu(#)", "Mul(#, half)", "Gather<axis=1>(#, swap)", "Max(#, boxes)"]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3).filter(lambda s: s.count(STEPS[3]) < 2))
def test_any_arithmetic_on_pixels_is_exact(steps):
    lines = [f"t{i + 1} = {step.replace('#', f't{i}')}" for i, step in enumerate(steps)]
    decode = f"{BOXES} t0 = Identity(boxes) {' '.join(lines)} y = Concat<axis=1>(t{len(steps)}, scores)"
    after, _ = rewritten(NormalizeBoxes(), head(decode, half=np.float32(0.5), swap=ints(2, 3, 0, 1)))
    assert_no_pixels(after)
