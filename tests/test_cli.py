import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import parse
from typer.testing import CliRunner

import qsurgeon
from qsurgeon.cli import app

ROOT = Path(__file__).parents[1]
NASTY = "[bold red]<img src=x>[/y]"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A folder with a model whose node names look like markup, and samples for it."""
    model = parse(
        """net (float[N,3,H,W] x) => (float[] y) {
            a = Conv(x, w)
            scores = Sigmoid(a)
            boxes = Mul(scores, side)
            y = Concat<axis=1>(boxes, scores)
        }""",
        w=(4, 3, 1, 1),
        side=640.0,
    )
    model.graph.node[-1].name = NASTY
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "net.onnx")
    np.save("c.npy", np.random.default_rng(0).normal(size=(24, 3, 8, 8)))
    Path("split.yaml").write_text("passes: [split_concat]")


def run(line, status=0):
    result = CliRunner().invoke(
        app, line.replace("DATA", "--calib c.npy --input-shape 1,3,8,8").split(), catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_apply_prints_a_table_and_no_log_noise():
    done = python(
        "-m", "qsurgeon", "apply", "split.yaml", "net.onnx", "--calib=c.npy", "--input-shape=1,3,8,8"
    )
    report = json.loads(Path("net-int8/report.json").read_text())
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(
        rf"split_concat +1 +{report['final']:.2f} +\+{report['passes'][0]['gain']:.2f}", done.stdout
    )


def test_a_failed_threshold_exits_1_and_still_writes():
    assert "--max-drop allows 1" in run("apply none net.onnx DATA --max-drop 1 -o out", 1)
    assert Path("out/model.tflite").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("apply none net.onnx", "--input-shape"),
        ("apply none missing.onnx", "no model file"),
        ("apply nnoe net.onnx", "Did you mean 'none'"),
        ("apply net.onnx none", "recipe comes first"),
        ("apply none net.onnx --input-shape 1,3,a,b", "as 1,3,640,640"),
        ("apply none net.onnx DATA --io int4", "Did you mean 'int8'"),
        ("apply none net.onnx DATA --max-drop -1", "max_drop"),
        ("apply none net.onnx DATA --max-drop nan", "max_drop"),
        ("apply none net.onnx DATA --eval nowhere", "does not exist"),
        ("apply none net.onnx DATA -o c.npy", "not a folder"),
        ("compare none net.onnx DATA", "two or more"),
        ("cut net.onnx --at score", "Did you mean 'scores'"),
        ("init c.npy", "not an ONNX model"),
    ],
)
def test_bad_input_exits_2_with_a_message_and_writes_nothing(line, message):
    assert message in run(line, 2)
    assert {path.name for path in Path().iterdir()} == {"net.onnx", "c.npy", "split.yaml"}


@pytest.mark.parametrize(
    ("line", "printed", "written"),
    [
        ("apply default net.onnx --input-shape 1,3,8,8", "Add --calib", "net-int8/tail.onnx"),
        ("apply none net.onnx DATA --no-score --qdq", "not scored", "net-int8/model-qdq.onnx"),
        ("apply split.yaml net.onnx DATA --ablate --formats", "float16", "net-int8/model-int16.tflite"),
        ("apply none net.onnx DATA --no-score --target tidl", "Target tidl", "net-int8/model.tflite"),
        ("compare none split.yaml net.onnx DATA", "split is clearly best", "net-comparison/report.html"),
        ("search net.onnx DATA --budget 0", "Kept the default", "net-search/recipe.yaml"),
        ("diagnose net.onnx DATA", NASTY, "net-diagnosis/report.json"),
        ("diagnose net.onnx --input-shape 1,3,8,8", NASTY, "net-diagnosis/report.html"),
        ("verify net.onnx net.onnx DATA", "100.00", "net-verified/report.json"),
        ("cut net.onnx --at scores boxes", "boxes", "net-cut.onnx"),
        ("init net.onnx", "colour order", "net.yaml"),
    ],
)
def test_each_command_prints_and_writes(line, printed, written):
    assert printed in run(line)
    assert Path(written).is_file()
    assert not any("<img" in page.read_text() for page in Path().glob("*/report.html"))


def test_verify_fails_past_max_drop():
    run("apply none net.onnx DATA --no-score")
    assert "--max-drop is 1" in run("verify net.onnx net-int8 DATA --max-drop 1", status=1)


def test_mistaken_library_options():
    with pytest.raises(qsurgeon.Refused, match="Did you mean 'calib'"):
        qsurgeon.apply("none", "net.onnx", calb="c.npy")
    with pytest.raises(qsurgeon.Refused, match="must be a path"):
        qsurgeon.apply("none", "net.onnx", labels=np.zeros(24))
    with pytest.raises(qsurgeon.Refused, match="give its path"):
        qsurgeon.verify("net.onnx", b"a .tflite in memory")


def test_verify_checks_one_file():
    run("apply none net.onnx DATA --no-score")
    assert "is full-integer" in run("verify net-int8/model.tflite")


def test_passes_lists_every_pass_and_option():
    listed = run("passes")
    assert all(name in listed for name in qsurgeon.passes.built_in()) and "ratio (default 2.0)" in listed
    assert "split_concat" in str(json.loads(run("passes --schema"))["properties"]["passes"])


def test_help_loads_no_heavy_library_and_apply_no_tensorflow():
    loaded = "print(*sys.modules, file=sys.stderr)"
    script = f"import atexit, sys, qsurgeon.cli; atexit.register(lambda: {loaded}); qsurgeon.cli.main()"
    helped = python("-c", script, "--help")
    assert "Usage" in helped.stdout and not {"numpy", "onnx", "pydantic"} & set(helped.stderr.split())
    for recipe, unneeded in (("none", {"tensorflow", "cv2"}), ("default", {"tensorflow"})):
        line = f"apply {recipe} net.onnx --calib c.npy --input-shape 1,3,8,8 --no-score"
        applied = python("-c", script, *line.split())
        assert applied.returncode == 0 and not unneeded & set(applied.stderr.split())


def test_each_command_is_a_library_function():
    for command in app.registered_commands:
        name = command.callback.__name__
        assert name == "passes" or getattr(qsurgeon, name).__name__ == name
    assert all(hasattr(qsurgeon, name) for name in qsurgeon.__all__)


def test_the_docs_name_every_flag():
    page = (ROOT / "docs" / "cli.md").read_text()
    for command in app.registered_commands:
        flags = set(re.findall(r"--[a-z-]+", run(f"{command.callback.__name__} --help")))
        assert not {flag for flag in flags if flag not in page}


def test_the_python_in_the_docs_runs_as_written():
    from qsurgeon.demo_data import DETECTOR
    from qsurgeon.demo_data.shapes import draw

    shutil.copy(DETECTOR, "model.onnx")
    np.save(
        "calib.npy", np.stack([draw(seed).image.transpose(2, 0, 1) for seed in range(12)]) / np.float32(255)
    )
    pages = [(ROOT / "docs" / name).read_text() for name in ("library.md", "outputs.md")]
    export, *others = re.findall(r"```python\n(.*?)```", pages[0], re.DOTALL)
    (inference,) = re.findall(r"```python\n(.*?)```", pages[1], re.DOTALL)
    exported, inferred = {"__name__": __name__}, {}
    exec(export, exported)
    expected = exported["result"].run(np.load("calib.npy")[0])["detections"]
    assert "qsurgeon" not in inference and "onnx" not in inference
    exec(inference, inferred)
    np.testing.assert_allclose(inferred["outputs"]["detections"], expected, atol=1e-3)
    for block in others:
        exec(block, exported)
