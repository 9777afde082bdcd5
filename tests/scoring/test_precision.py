import json

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from pictures import replay

from qsurgeon.scoring.judge import Judge
from qsurgeon.scoring.precision import AveragePrecision
from qsurgeon.scoring.tasks import TaskSpec


def scenes(seed, count=25):
    """COCO labels with crowds and hidden keypoints, and noisy detections with tied scores."""
    random, objects, outputs = np.random.default_rng(seed), [], []
    for image in range(count):
        rows = []
        for _ in range(random.integers(6)):
            box, label = random.uniform([0, 0, 10, 10], [30, 30, 30, 30]), int(random.integers(3))
            points = np.c_[box[:2] + random.random((17, 2)) * box[2:], 2 * (random.random(17) < 0.7)]
            shown = points * (points[:, 2:] > 0) * (random.random() < 0.85)
            objects.append(
                {
                    "id": len(objects) + 1, "image_id": image, "category_id": label + 1, "bbox": box.tolist(),
                    "area": box[2] * box[3], "iscrowd": int(random.random() < 0.15),
                    "keypoints": shown.ravel().tolist(), "num_keypoints": int((shown[:, 2] > 0).sum()),
                }
            )  # fmt: skip
            for _ in range(random.integers(4)):
                corners = np.r_[box[:2], box[:2] + box[2:]] + random.normal(0, 1.3, 4)
                guess = label if random.random() < 0.8 else random.integers(3)
                moved = points + random.normal(0, random.uniform(0.3, 2), points.shape)
                rows.append([*corners, random.integers(1, 20) / 20, guess, *moved.ravel()])
        outputs.append({"y": np.float32(rows).reshape(1, -1, 57)})
    labels = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": 64, "height": 64} for i in range(count)],
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate("abc")],
        "annotations": objects,
    }
    return labels, outputs


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["detection", "pose"])
def test_it_equals_the_coco_evaluator(kind, seed, tmp_path):
    labels, outputs = scenes(seed)
    (tmp_path / "l.json").write_text(json.dumps(labels))
    samples, runner = replay(outputs)
    judge = Judge(runner, samples, TaskSpec(kind=kind, decoder="nms"), tmp_path / "l.json")
    results = [
        {"image_id": image, "category_id": int(r[5]) + 1, "score": r[4]}
        | ({"keypoints": r[6:]} if kind == "pose" else {"bbox": [r[0], r[1], r[2] - r[0], r[3] - r[1]]})
        for image, output in enumerate(outputs)
        for r in output["y"][0].tolist()
    ]
    if kind == "detection":  # the evaluator would skip objects with no keypoints
        labels["annotations"] = [
            {k: v for k, v in a.items() if "keypoints" not in k} for a in labels["annotations"]
        ]
    truth = COCO(labels)
    oracle = COCOeval_faster(truth, truth.loadRes(results), "keypoints" if kind == "pose" else "bbox")
    oracle.run()
    assert 5 < judge.float_score.value < 95
    assert judge.float_score.value == pytest.approx(100 * oracle.stats[0], abs=1e-6)


def test_weighing_an_image_equals_repeating_it():
    random = np.random.default_rng(0)
    records = [
        {
            "scores": random.random(8),
            "classes": random.integers(3, size=8),
            "outcome": random.choice(3, (8, 10), p=[0.7, 0.2, 0.1]),
            "wanted": np.arange(24) % 3,
        }
        for _ in range(12)
    ]
    metric, counts = AveragePrecision(None, (1, 1), True), random.integers(3, size=12)
    repeated = [record for record, count in zip(records, counts, strict=True) for _ in range(count)]
    expected = metric.total(repeated, np.ones((1, len(repeated))))
    assert expected > 1
    assert metric.total(records, counts[None].astype(np.float32)) == pytest.approx(expected)
