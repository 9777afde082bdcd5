import subprocess
import sys

import numpy as np
import pytest
from helpers import load, samples_for
from lowering import calibrated, one
from networks import after

from qsurgeon.errors import Refused
from qsurgeon.graph.grids import Grid
from qsurgeon.graph.runtime import Session, quantize_linear
from qsurgeon.parallel import imap
from qsurgeon.passes import DetachDecode
from qsurgeon.tflite.convert import build, convert
from qsurgeon.tflite.flatbuffer import write_program
from qsurgeon.tflite.inner import Inspector, Trace
from qsurgeon.tflite.run import TfliteRunner, deployed, latency, read_tflite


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


@pytest.mark.parametrize("grid", [Grid(0.5, -3), Grid(1 / 255, -128), Grid(0.25, 0, 16)], ids=str)
def test_inputs_are_rounded_as_the_passes_assume(grid):
    values = np.float32([*np.arange(-700, 700) * grid.scale / 4, -np.inf, -1e30, 1e30, np.inf])
    found = quantize_linear(values, grid.scale, np.array(grid.zero, f"int{grid.bits}"))
    assert np.array_equal(found, grid.quantize(values))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("channels", [1, 3, 4, 5])
def test_an_image_goes_in_channels_last(batch, channels):
    model = load(one((batch, channels, 4, 5), "y = Conv(x, w)"), w=(2, channels, 1, 1))
    image, runner = calibrated(model)["x"], TfliteRunner(convert(model))
    assert np.array_equal(runner.encode("x", image), runner.inputs["x"].quantize(image).transpose(0, 2, 3, 1))


@pytest.mark.parametrize("options", [{}, {"io": "uint8"}, {"format": "int16"}], ids=str)
def test_deployed_is_exactly_the_file_and_then_the_tail(options):
    text = """g (float[1,3,4,5] x) => (float[] y, float[] plain) {
        a = Conv(x, w)  r = Reshape(a, shape)  t = Transpose<perm=[0,1,3,2]>(r)  y = Sigmoid(t)
        b = Conv(x, v)  plain = ReduceMean(b)  }"""
    model = load(text, w=(6, 3, 1, 1), v=(2, 3, 1, 1), shape=np.int64([1, 2, 3, 20]))
    model, _ = after(model, DetachDecode())
    feed, content = calibrated(model), convert(model, **options)
    found, expected = deployed(content, model)(feed), Session(model.tail)(TfliteRunner(content)(feed))
    assert found.keys() == expected.keys() == {"y", "plain"}
    assert all(np.array_equal(found[name], value) for name, value in expected.items())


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
