import subprocess
import sys

import numpy as np
import pytest
from helpers import load, samples_for
from lowering import calibrated, one

from qsurgeon.errors import Refused
from qsurgeon.graph.runtime import Session
from qsurgeon.parallel import imap
from qsurgeon.tflite.convert import build, convert
from qsurgeon.tflite.flatbuffer import write_program
from qsurgeon.tflite.inner import Inspector, Trace
from qsurgeon.tflite.run import TfliteRunner, latency, read_tflite


@pytest.fixture
def model():
    body = (
        "a = Conv(x, w) r = Relu(a) t = Transpose<perm=[0,1,3,2]>(r) s = Tanh(t) b = Conv(s, v) y = Add(b, b)"
    )
    model = load(one((1, 3, 4, 5), body), w=(6, 3, 1, 1), v=(6, 6, 1, 1))
    calibrated(model)
    return model


def test_threads_do_not_disturb_each_other(model):
    runner, samples = TfliteRunner(convert(model)), samples_for(model, 200)
    together = list(imap(runner, samples))
    assert all(
        np.array_equal(found["y"], runner(feed)["y"]) for found, feed in zip(together, samples, strict=True)
    )
    assert 0 < latency(runner.content, seconds=0) < np.inf


def test_a_wrong_shape_is_named(model):
    with pytest.raises(Refused, match=r"'x'.*\(1, 4, 5, 3\).*\(1, 3, 5, 5\)"):
        TfliteRunner(convert(model))({"x": np.zeros((1, 3, 5, 5), np.float32)})


def test_a_file_without_notes_shows_its_layout_by_its_shape(model):
    program, feed = build(model), calibrated(model)
    program.notes.clear()
    foreign, expected = TfliteRunner(write_program(program)), TfliteRunner(convert(model))(feed)["y"]
    assert np.array_equal(foreign(feed)["y"], expected)
    assert np.array_equal(foreign({"x": feed["x"].transpose(0, 2, 3, 1)})["y"], expected)


def test_inner_tensors_come_by_onnx_name_and_layout(model):
    feed, trace = calibrated(model), Trace(model)
    found = trace(feed)
    assert set(found) == {"x", "r", "t", "s", "b", "y"}
    for name, expected in Session(model.body, ["r", "t", "s", "b"])(feed).items():
        assert np.abs(found[name] - expected).max() < 0.04


def test_an_inner_tensor_is_what_its_operator_produced(model):
    feed, inspector = calibrated(model), Inspector(convert(model))
    stored, relu = inspector.run(feed), inspector.tensor("r")
    assert np.array_equal(stored[relu], inspector.read("r", feed, raw=True))
    expected = Session(model.body, ["r"])(feed)["r"].transpose(0, 2, 3, 1)
    assert np.abs(inspector.read("r", feed) - expected).max() < 3 * relu.scale
    with pytest.raises(Refused, match="no tensor 'rr'"):
        inspector.tensor("rr")


def test_running_prints_nothing(model, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(convert(model))
    script = "import sys; from qsurgeon.tflite.run import *; latency(read_tflite(sys.argv[1]), 0)"
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""


def test_bad_files_give_a_message(model, tmp_path):
    crashing = build(model)
    add = next(op for op in crashing.operators if op.code == "ADD")
    add.output.quantization = add.output.quantization._replace(scales=np.float32([1e-12]))
    cases = {
        "not a TFLite model": b"some text",
        "cannot run": convert(model)[:600],
        "crashes the LiteRT interpreter": write_program(crashing),
    }
    for message, content in cases.items():
        (path := tmp_path / "model.tflite").write_bytes(content)
        with pytest.raises(Refused, match=message):
            read_tflite(path)
    with pytest.raises(Refused, match="Cannot read"):
        read_tflite(tmp_path / "missing.tflite")
