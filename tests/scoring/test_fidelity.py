import numpy as np
import pytest
from pictures import replay

from qsurgeon.scoring.judge import Judge

RANDOM = np.random.default_rng(0)


def head(objectness=True):
    """Boxes in pixels, with a few confident cells among many quiet ones."""
    table = np.c_[RANDOM.uniform(0, 640, (600, 2)), RANDOM.uniform(20, 60, (600, 2)), RANDOM.random((600, 6))]
    table[20:, 4 : 5 if objectness else None] *= 0.002
    return table[None].astype(np.float32)


def fidelity(outputs, change):
    """Of the outputs after `change` edits a copy of each sample's in place, or returns new ones."""
    samples, runner = replay(outputs)
    judge = Judge(runner, samples)
    assert (judge.metric, judge.float_score.value) == ("fidelity", pytest.approx(100))

    def changed(feed):
        copy = {name: value.copy() for name, value in runner(feed).items()}
        return change(copy) or copy

    return judge.score(changed)


def rounded(step, where=np.s_[...]):
    def change(outputs):
        outputs["y"][where] = np.round(outputs["y"][where] / step) * step

    return change


@pytest.mark.parametrize("transposed", [False, True])
def test_dead_scores_beside_large_boxes_give_zero(transposed):
    outputs = [{"y": head(False).transpose(0, 2, 1) if transposed else head(False)} for _ in range(4)]
    score = fidelity(outputs, rounded(2.5))
    assert score.value < 1
    assert score.parts["y[0:4] boxes"] > 90
    assert score.parts["y[4:10] confidence"] < 1


def test_it_falls_as_boxes_get_coarser_and_ignores_the_background():
    outputs = [{"y": head()} for _ in range(4)]
    values = [fidelity(outputs, rounded(step, np.s_[..., :4])).value for step in (0.5, 2.5, 10)]
    assert 100 > values[0] > values[1] > 90 > values[2]
    assert fidelity(outputs, rounded(1000, np.s_[:, 20:, :4])).value > 99.9


def test_keypoints_are_judged_against_their_box():
    outputs = [{"y": np.dstack([y[..., :5], y[..., :2] + 3])} for y in (head() for _ in range(4))]
    assert fidelity(outputs, rounded(10, np.s_[..., 5:])).parts["y[5:7] points"] < 70


def test_a_small_output_beside_a_large_one_counts():
    outputs = [
        {"y": 1e-3 * RANDOM.normal(size=(1, 4, 8, 8)), "z": RANDOM.normal(size=(1, 50))} for _ in range(4)
    ]
    assert fidelity(outputs, rounded(1)).value == 0


def test_score_logits_may_lose_their_negative_tail_but_not_their_top():
    outputs = [{"y": RANDOM.normal(-9, 2, (1, 3, 16, 16))} for _ in range(4)]
    for output in outputs:
        output["y"][0, :, 3, 3] = 3
    assert fidelity(outputs, lambda o: {"y": o["y"].clip(-7, None)}).value > 99.5
    assert fidelity(outputs, lambda o: {"y": o["y"].clip(None, -1)}).value < 60


def test_class_logits_lose_much_with_their_top():
    outputs = [{"y": RANDOM.normal(size=(1, 1000)) + 9 * np.eye(1000)[i]} for i in range(8)]
    assert fidelity(outputs, rounded(0.05)).value > 99.5
    assert fidelity(outputs, lambda o: {"y": o["y"].clip(None, 2)}).value < 20


def test_masks():
    maps = [np.pad(np.ones((6 + i, 8), int), ((0, 26 - i), (0, 24)))[None] for i in range(4)]
    for outputs in ([{"y": m} for m in maps], [{"y": m[..., None] * 0.9} for m in maps]):
        assert fidelity(outputs, lambda o: {"y": 0 * o["y"]}).value < 1
        assert 60 < fidelity(outputs, lambda o: {"y": np.roll(o["y"], 1, 2)}).value < 90


def final_boxes(count):
    corner = RANDOM.uniform(0, 500, (count, 2))
    rows = np.c_[corner, corner + 40, np.sort(RANDOM.uniform(0.3, 1, count))[::-1]]
    return {"y": rows[None].astype(np.float32), "labels": RANDOM.integers(3, size=(1, count))}


@pytest.mark.parametrize("counts", [(6, 6, 6, 6), (6, 0, 3, 9)])
def test_final_boxes_are_matched_whatever_their_order_and_number(counts):
    outputs = [final_boxes(count) for count in counts]
    assert fidelity(outputs, lambda o: {k: v[:, ::-1] for k, v in o.items()}).value == pytest.approx(100)
    assert 80 < fidelity(outputs, lambda o: {k: v[:, :-1] for k, v in o.items()}).value < 100
    assert fidelity(outputs, lambda o: {k: v[:, :0] for k, v in o.items()}).value < 1
    assert fidelity(outputs, lambda o: o | {"labels": o["labels"] + 1}).value < 1


def test_odd_outputs_give_finite_scores():
    outputs = [
        {
            "y": RANDOM.normal(size=(1, 4)),
            "scalar": np.array(i + 0.5),
            "zero": np.zeros((1, 2)),
            "n": np.arange(i),
        }
        for i in range(4)
    ]
    assert fidelity(outputs, lambda o: o | {"y": o["y"] * np.nan}).value == 0


def test_class_probabilities_are_not_taken_for_a_final_box():
    outputs = [{"y": np.sort(RANDOM.dirichlet(np.ones(8)))[None]} for _ in range(4)]
    assert list(fidelity(outputs, rounded(0.01)).parts) == ["y[0:8] scores"]


@pytest.mark.parametrize("shape", [(1, 4), (1, 6), (1, 7), (2, 7), (100, 7), (1, 1, 7), (1, 10)])
def test_class_scores_do_not_pass_for_a_list_of_boxes(shape):
    random = np.random.default_rng(0)

    def draw(_=None):
        return {"y": random.dirichlet([0.2] * shape[-1], shape[:-1]).astype(np.float32)}

    assert fidelity([draw() for _ in range(16)], draw).value < 20
