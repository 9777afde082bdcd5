import numpy as np
import pytest

from qsurgeon.errors import Refused
from qsurgeon.scoring.decoders import detect
from qsurgeon.scoring.tasks import TaskSpec

SIZE = (64, 96)  # 96 + 24 + 6 cells
BOX, CENTRED = [20, 8, 52, 40], [36, 24, 32, 32]


def cells(row, at=110):
    """One live cell: by default column 2, row 2 at stride 16."""
    table = np.zeros((1, 126, len(row)), np.float32)
    table[0, at] = row
    return table


def bins(*sides):
    return 50 * np.eye(8)[list(sides)].ravel()


FORMS = {
    "yolov5": ("yolov5", {"y": cells([*CENTRED, 0.75, 0.1, 0.8])}),
    "yolox": ("yolox", {"y": cells([0.25, -0.5, np.log(2), np.log(2), 0.75, 0.1, 0.8])}),
    "yolov8": ("yolov8", {"y": cells([*CENTRED, 0.1, 0.6]).transpose(0, 2, 1)}),
    "xyxy joined": ("xyxy", {"y": cells([*BOX, 0.1, 0.6])}),
    "xyxy apart": ("xyxy", {"s": cells([0.1, 0.6]).transpose(0, 2, 1), "b": cells(BOX)[:, :, None]}),
    "one table": ("nms", {"y": cells([*BOX, 0.6, 1])}),
    "with labels": ("nms", {"dets": cells([*BOX, 0.6]), "l": np.ones((1, 126), int)}),
    "image first": ("nms", {"y": np.float32([[1, 0, 0, 9, 9, 0, 0.9], [0, *BOX, 1, 0.6]])}),
    "unbatched": ("nms", {"b": np.float32([BOX]), "l": np.array([1]), "s": np.float32([0.6])}),
    "four outputs": (
        "nms",
        {"num": np.array([[1]]), "classes": cells([1])[..., 0], "s": cells([0.6])[..., 0], "b": cells(BOX)},
    ),
    "function": (lambda outputs, size: ([BOX], [0.6], [1]), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_box(form):
    decoder, outputs = FORMS[form]
    found = detect(outputs, SIZE, TaskSpec(kind="detection", decoder=decoder), 0.5)
    assert np.c_[found.boxes, found.scores, found.classes] == pytest.approx(np.array([[*BOX, 0.6, 1]]))


def test_nanodet_levels():
    levels = [np.split(cells(row), [96, 120], 1) for row in ([0.1, 0.6], bins(1, 2, 0, 1))]
    outputs = {str(i): value for i, value in enumerate([*levels[0], *levels[1]])}
    found = detect(outputs, SIZE, TaskSpec(kind="detection", decoder="nanodet"), 0.5)
    assert found.boxes == pytest.approx(np.array([[24, 8, 40, 56]]))


def test_normalized_pose_and_extra_channels():
    row = [*np.divide(CENTRED, [96, 64, 96, 64]), 0.6, 0.5, 0.25, 0.9]
    outputs = {"y": cells(row).transpose(0, 2, 1)}
    found = detect(outputs, SIZE, TaskSpec(kind="pose", decoder="yolov8", keypoints=1, normalized=True), 0.5)
    assert np.append(found.boxes, found.keypoints) == pytest.approx([*BOX, 48, 16, 0.9], abs=1e-4)
    assert detect(outputs, SIZE, TaskSpec(kind="detection", decoder="yolov8", classes=1), 0.5).scores < 0.7


def test_nms_is_per_class_and_looks_past_a_crowd_of_duplicates():
    rows = np.float32(
        [[*BOX, 0.9, 0]] * 700 + [[*BOX, 0, 0.5], [60, 0, 70, 9, 0.2, 0], [np.nan] * 4 + [1, 0]]
    )
    found = detect({"y": rows[None]}, SIZE, TaskSpec(kind="detection", decoder="xyxy"), 0.5)
    assert found.scores == pytest.approx([0.9, 0.5, 0.2])


@pytest.mark.parametrize("decoder", ["yolox", "yolov5", "yolov8", "nanodet", "xyxy", "nms", lambda *_: None])
def test_outputs_of_another_form_are_refused(decoder):
    with pytest.raises(Refused, match="decoder"):
        detect(
            {"y": np.ones((1, 3, 8, 8), np.float32)}, SIZE, TaskSpec(kind="detection", decoder=decoder), 0.5
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "detection", "decoder": "yolo8"}, "Did you mean 'yolov8'"),
        ({"kind": "detection", "decoder": "os:system"}, "is not one of"),
        ({"kind": "detection"}, "needs a `decoder`"),
        ({"kind": "classification", "decoder": "nms"}, "gives boxes"),
        ({"kind": "pose", "decoder": "nms", "sigmas": [0.1]}, "1 sigmas for 17"),
        ({}, "give `kind`"),
    ],
)
def test_a_task_must_make_sense(options, message):
    with pytest.raises(ValueError, match=message):
        TaskSpec(**options)


def test_a_transposed_table_is_recognised_on_a_small_input():
    found = detect(
        {"y": cells([*CENTRED, 0.1, 0.6])}, SIZE, TaskSpec(kind="detection", decoder="yolov8"), 0.5
    )
    assert found.boxes.tolist() == [BOX] and found.class_count == 2
    with pytest.raises(Refused, match="expects an output of"):
        detect(FORMS["yolov8"][1], SIZE, TaskSpec(kind="detection", decoder="yolov5"), 0.5)
