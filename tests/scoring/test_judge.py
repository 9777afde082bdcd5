import importlib.util
import json

import numpy as np
import pytest
from helpers import CORPUS, needs_corpus
from pictures import folder_of, replay

from qsurgeon.data.images import InputSpec
from qsurgeon.data.sources import open_samples
from qsurgeon.errors import Refused
from qsurgeon.graph.intake import intake
from qsurgeon.graph.runtime import Session
from qsurgeon.scoring.judge import Judge
from qsurgeon.scoring.metrics import Custom
from qsurgeon.scoring.precision import AveragePrecision
from qsurgeon.scoring.score import Score, difference, resamples
from qsurgeon.scoring.tasks import TaskSpec

SEGMENT = TaskSpec(kind="segmentation")
CLASSIFY = TaskSpec(kind="classification")


def voting(*classes):
    return replay([{"y": np.eye(3, dtype=np.float32)[[c]]} for c in classes])


def test_top_1_with_labels_and_as_agreement(tmp_path):
    samples, runner = voting(0, 1, 2, 2)
    np.save(tmp_path / "l.npy", [0, 1, 2, 0])
    other = voting(0, 0, 2, 0)[1]
    labelled, agreeing = Judge(runner, samples, None, tmp_path / "l.npy"), Judge(runner, samples, CLASSIFY)
    assert (labelled.metric, labelled.float_score.value, labelled.score(other).value) == ("top-1", 75, 75)
    assert (agreeing.metric, agreeing.float_score.value) == ("agreement top-1", 100)
    assert agreeing.score(other).value == 50


def test_class_subfolders_are_labels_by_themselves(tmp_path):
    samples = folder_of(tmp_path, ["cat/1.png", "dog/1.png", "dog/2.png", "dog/3.png"])
    judge = Judge(lambda feed: {"y": np.float32([[0.8]])}, samples, CLASSIFY)
    assert (judge.metric, judge.float_score.value, judge.class_names) == ("top-1", 75, ["cat", "dog"])


@pytest.mark.parametrize("form", ["planes", "last", "probability", "logit", "classes"])
def test_mean_iou(form, tmp_path):
    half = np.tile(np.arange(16) >= 8, (1, 16, 1))
    planes = np.stack([~half, half], 1).astype(np.float32)
    value = {
        "planes": planes,
        "last": planes.transpose(0, 2, 3, 1),
        "probability": planes[:, 1:] * 0.6 + 0.2,
        "logit": planes[:, 1:] * 0.4 - 0.2,
        "classes": half.astype(int),
    }[form]
    np.save(tmp_path / "l.npy", np.tile(np.arange(64) >= 16, (2, 64, 1)))
    samples, runner = replay([{"y": value}] * 2)
    judge = Judge(runner, samples, SEGMENT, tmp_path / "l.npy")
    assert judge.float_score.value == pytest.approx(100 * (16 / 32 + 32 / 48) / 2)


def test_class_numbers_in_a_float_map_are_not_a_foreground_score(tmp_path):
    classes = np.tile(np.arange(64) // 16, (1, 64, 1))
    np.save(tmp_path / "l.npy", classes.repeat(2, 0))
    samples, runner = replay([{"y": classes.astype(np.float32)}] * 2)
    assert Judge(runner, samples, SEGMENT, tmp_path / "l.npy").float_score.value == 100


def test_segmentation_refuses_what_cannot_fit(tmp_path):
    np.save(tmp_path / "l.npy", np.full((2, 64, 64), 3))
    samples, runner = replay([{"y": np.zeros((1, 3, 16, 16), np.float32)}] * 2)
    with pytest.raises(Refused, match="has the value 3, but the model has 3 classes"):
        Judge(runner, samples, SEGMENT, tmp_path / "l.npy")
    samples, runner = replay([{"y": np.zeros((1, 320, 9), np.float32)}] * 2)
    with pytest.raises(Refused, match="needs a map"):
        Judge(runner, samples, SEGMENT)


def test_a_function_as_the_metric():
    samples, runner = voting(0, 1, 2, 2)
    judge = Judge(
        runner, samples, TaskSpec(metric=lambda found, wanted, i: 10 * i * (found["y"] * wanted["y"]).sum())
    )
    assert (judge.float_score.value, judge.score(voting(0, 1, 0, 0)[1]).value) == (15, 2.5)
    with pytest.raises(Refused, match="one finite number"):
        Judge(runner, samples, TaskSpec(metric=lambda *_: None))


def test_the_float_model_runs_once_per_sample():
    samples, runner = voting(*[0, 1, 2] * 7)
    calls = []
    Judge(lambda feed: calls.append(1) or runner(feed), samples).score(runner)
    assert len(calls) == 21


def test_a_detector_that_finds_nothing_is_scored_by_fidelity(tmp_path):
    samples, runner = replay([{"y": np.full((1, 20, 6), 0.1, np.float32)}] * 2)
    judge = Judge(runner, samples, TaskSpec(kind="detection", decoder="yolov5"))
    assert judge.metric == "fidelity"
    assert "finds nothing" in judge.warnings[0]
    with pytest.raises(Refused, match="do not exist"):
        Judge(runner, samples, None, labels := tmp_path / "labels.json")
    labels.touch()
    with pytest.raises(Refused, match="what the outputs mean"):
        Judge(runner, samples, None, labels)


def test_copies_of_a_sample_add_no_certainty():
    samples, runner = voting(0)
    judge = Judge(runner, samples * 50, CLASSIFY)
    found = judge.difference(judge.score(voting(1)[1]), judge.float_score)
    assert (found.gain, found.clear) == (-100, False)


def draw_top_1(random, count):
    hard = random.random(count)
    return [[{"value": v} for v in 100 * (hard + random.normal(0, 0.2, count) < p)] for p in (0.75, 0.7)]


def draw_boxes(random, count):
    """Two detectors of one object an image, which err alike on hard images."""
    hard, sides = random.random(count), []
    for blur in (0.1, 0.25):
        overlap = 1 - 0.5 * hard - np.abs(random.normal(0, blur, count))
        outcome, scores = overlap[:, None] > np.linspace(0.5, 0.95, 10), random.random(count) - hard
        sides.append(
            [
                {
                    "scores": scores[[i]],
                    "classes": np.zeros(1),
                    "outcome": outcome[[i]],
                    "wanted": np.zeros(1),
                }
                for i in range(count)
            ]
        )
    return sides


@pytest.mark.parametrize(
    ("metric", "draw", "runs"),
    [(Custom(None), draw_top_1, 600), (AveragePrecision(None, (1, 1), True), draw_boxes, 200)],
)
def test_intervals_cover_the_truth_95_times_in_100(metric, draw, runs):
    random, count = np.random.default_rng(1), 60
    a, b = (metric.total(records, np.ones((1, 40_000)))[0] for records in draw(random, 40_000))
    weights, covered = resamples(list(range(count))), 0
    for _ in range(runs):
        totals = [metric.total(records, weights) for records in draw(random, count)]
        low, high = difference(*(Score(t[0], {}, tuple(t[1:])) for t in totals), count).interval
        covered += low <= a - b <= high
    assert 0.92 <= covered / runs <= 0.98


@needs_corpus
def test_tensors_and_map_equal_the_corpus_scorer(tmp_path):
    spec = importlib.util.spec_from_file_location("corpus_scorer", CORPUS / "score.py")
    scorer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scorer)
    case = scorer.Case("yolox_nano")
    labels = json.loads((case.data / "val.json").read_text())
    labels["images"] = labels["images"][:6]
    labels["annotations"] = [
        a for a in labels["annotations"] if a["image_id"] in {i["id"] for i in labels["images"]}
    ]
    (tmp_path / "val.json").write_text(json.dumps(labels))
    (tmp_path / "val").symlink_to(case.data / "val")
    case.data = tmp_path
    files, graph = [tmp_path / "val" / i["file_name"] for i in labels["images"]], intake(case.path).original
    samples = open_samples(files, graph, InputSpec(resize="letterbox-corner", color="bgr"))
    assert np.array_equal(samples[0]["images"], case.load(files[0])[0])
    judge = Judge(Session(graph), samples, TaskSpec(kind="detection", decoder="yolox"), tmp_path / "val.json")
    assert judge.float_score.value == pytest.approx(
        scorer.score(case, scorer.onnx_runner(case.path)), abs=0.01
    )
