import json

import onnx
import pytest
from helpers import parse

import qsurgeon
from qsurgeon.demo_data import DETECTOR
from qsurgeon.errors import Refused


def draft(tmp_path, model, **options):
    starter = qsurgeon.init(model, output=tmp_path / "r.yaml", **options)
    doubts = {setting.key for setting in starter.settings if not setting.sure}
    assert starter.text.count("CHECK:") == len(doubts)
    return qsurgeon.load_recipe(tmp_path / "r.yaml"), doubts


def net(ending, shape="1,3,32,32", channels=9, **metadata):
    text = f"net (float[{shape}] x) => (float[] y) {{ a = Conv<strides=[4,4]>(x, w) {ending} }}"
    model = parse(text, w=(channels, 3, 1, 1), rows=[1, channels, -1])
    onnx.helper.set_model_props(model, metadata)
    return model


def test_what_the_graph_does_not_settle_is_marked(tmp_path):
    recipe, doubts = draft(tmp_path, DETECTOR)
    assert recipe.passes == qsurgeon.load_recipe("default").passes
    assert recipe.settings.task.decoder == "yolov5"
    assert doubts == {"input.resize", "input.color", "input.mean", "input.std", "task.decoder"}
    assert json.loads((tmp_path / "r.yaml.json").read_text())["model"] == "detector.onnx"


def test_metadata_settles_the_size_the_input_and_the_task(tmp_path):
    facts = {"author": "Ultralytics", "task": "pose", "imgsz": "[64, 96]", "kpt_shape": "[2, 3]"}
    recipe, doubts = draft(tmp_path, net("y = Reshape(a, rows)", "N,3,H,W", 11, **facts))
    settings = recipe.settings
    assert not doubts and settings.input_shape == (1, 3, 64, 96) and settings.input.resize == "letterbox"
    assert (settings.task.kind, settings.task.decoder, settings.task.keypoints) == ("pose", "yolov8", 2)


def test_an_open_size_is_asked_for_not_guessed(tmp_path):
    model = net("y = GlobalAveragePool(a)", "N,3,H,W")
    recipe, doubts = draft(tmp_path, model)
    assert recipe.settings.input_shape is None and "input_shape" in doubts
    assert recipe.settings.task.kind == "classification"
    assert draft(tmp_path / "b", model, input_shape="1,3,8,8")[0].settings.input_shape == (1, 3, 8, 8)


def test_outputs_of_no_known_form_get_no_task(tmp_path):
    recipe, doubts = draft(tmp_path, net("y = Relu(a)"))
    assert recipe.settings.task is None and "task" in doubts


def test_an_edited_recipe_is_not_overwritten(tmp_path):
    (tmp_path / "r.yaml").write_text("passes: []")
    with pytest.raises(Refused, match="already exists"):
        qsurgeon.init(DETECTOR, output=tmp_path / "r.yaml")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["passes: []"]
