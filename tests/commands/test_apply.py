import json
import re
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from helpers import parse

import qsurgeon
from qsurgeon import pipeline
from qsurgeon.errors import CheckFailed, Refused
from qsurgeon.graph.intake import intake
from qsurgeon.graph.model import Range
from qsurgeon.graph.runtime import Session, noise
from qsurgeon.passes import DetachDecode, Outcome, Pass
from qsurgeon.tflite.run import TfliteRunner

CONTRACT = {"metric", "float", "baseline", "final", "passes"}
FILES = {
    "model.tflite",
    "tail.onnx",
    "tail.tflite",
    "model.onnx",
    "manifest.json",
    "report.json",
    "report.html",
}
# Pixels and scores share the output's scale, so the scores die unless a pass parts them.
MODEL = parse(
    """net (float[1,3,8,8] x) => (float[1,8,8,8] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1)
        b = Relu(a)
        place = Conv(b, w2)
        unit = Sigmoid(place)
        boxes = Mul(unit, side)
        logits = Conv(b, w3)
        scores = Sigmoid(logits)
        y = Concat<axis=1>(boxes, scores)
    }""",
    w1=(6, 3, 3, 3),
    w2=(4, 6, 1, 1),
    w3=(4, 6, 1, 1),
    side=640.0,
)
CALIB, EVAL = np.split(np.random.default_rng(0).normal(size=(40, 3, 8, 8)).astype(np.float32), 2)


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    from qsurgeon.commands import job

    real = job.latency
    monkeypatch.setattr(job, "latency", lambda content: real(content, 0))


@dataclass(frozen=True)
class Squeeze(Pass):
    """Exact in float, ruinous in int8."""

    def run(self, model, context):
        model.ranges["b"] = Range(0, 1e-3)
        return Outcome(["b"])


@dataclass(frozen=True)
class Blur(Pass):
    exact = False

    def run(self, model, context):
        model.body.define("b", "LeakyRelu", ["a"], alpha=0.3)
        return Outcome(["b"], [("elsewhere", "it is fine")])


def names(folder):
    return {path.name for path in folder.iterdir()}


def read(folder, name):
    return json.loads((folder / name).read_text())


def test_the_folder_follows_the_contract(tmp_path, capfd):
    untouched = MODEL.SerializeToString()
    result = qsurgeon.apply([DetachDecode()], MODEL, calib=CALIB, eval=EVAL, output=tmp_path / "out")
    folder = tmp_path / "out"
    assert capfd.readouterr() == ("", "") and MODEL.SerializeToString() == untouched
    assert names(folder) == FILES and result.ok
    interpreter = Interpreter(str(folder / "model.tflite"))
    assert not any(np.issubdtype(t["dtype"], np.floating) for t in interpreter.get_tensor_details())

    feed = {"x": EVAL[:1]}
    expected = Session(MODEL)(feed)["y"]
    tail = Session(onnx.load(folder / "tail.onnx"))
    deployed = tail(TfliteRunner((folder / "model.tflite").read_bytes())(feed))["y"]
    np.testing.assert_allclose(deployed[:, 4:], expected[:, 4:], atol=0.05)
    np.testing.assert_array_equal(result.run(EVAL[0])["y"], deployed)
    np.testing.assert_allclose(
        tail(Session(onnx.load(folder / "model.onnx"))(feed))["y"], expected, rtol=1e-4
    )

    report, manifest = read(folder, "report.json"), read(folder, "manifest.json")
    (entry,) = report["passes"]
    assert report["float"] == pytest.approx(100) and report["baseline"] < 70 and report["final"] > 95
    assert entry["gain"] == pytest.approx(report["final"] - report["baseline"])
    assert entry["interval"][0] < entry["gain"] < entry["interval"][1] and 0.9 < entry["share"] <= 1
    assert entry["matched"] == len(entry["sites"]) > 0 and entry["size"] == len(result.tflite)
    assert manifest["inputs"][0]["shape"] == [1, 8, 8, 3] and manifest["inputs"][0]["scale"] > 0
    assert manifest["recipe"] == {"passes": ["detach_decode"]}


def test_the_same_inputs_give_the_same_bytes_and_no_machine_path(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    np.save(tmp_path / "c.npy", CALIB)
    (tmp_path / "r.yaml").write_text("passes: [detach_decode]\ndata: {calib: c.npy}")
    for name in "ab":
        qsurgeon.apply(tmp_path / "r.yaml", tmp_path / "m.onnx", score=False, output=tmp_path / name)
    for name in FILES - {"manifest.json", "report.json"}:
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in (tmp_path / "a").iterdir())


def test_without_data_the_rewrites_that_need_none_are_written(tmp_path):
    result = qsurgeon.apply(["detach_decode", "clip_ranges"], MODEL, output=tmp_path)
    report = read(tmp_path, "report.json")
    assert names(tmp_path) == FILES - {"model.tflite", "tail.tflite"}
    assert report.keys() >= CONTRACT and report["final"] is None and result.ok
    assert [bool(entry["skipped"]) for entry in report["passes"]] == [False, True]
    assert "--calib" in (tmp_path / "report.html").read_text()
    with pytest.raises(Refused, match="not converted"):
        result.run(EVAL[0])


def test_no_score_converts_once_from_every_sample(monkeypatch):
    converted, real = [], pipeline.convert
    monkeypatch.setattr(pipeline, "convert", lambda *a, **k: converted.append(1) or real(*a, **k))
    report = qsurgeon.apply(["split_concat", "detach_decode"], MODEL, calib=CALIB, score=False).report
    assert len(converted) == 1 and report["samples"] == {
        "calibration": 20,
        "evaluation": 0,
        "held_back": False,
    }
    assert report.keys() >= CONTRACT and report["passes"][0].keys() >= {"name", "matched", "gain", "interval"}


def test_without_eval_samples_are_held_back_and_one_sample_is_not_scored():
    report = qsurgeon.apply([], MODEL, calib=CALIB).report
    assert report["samples"] == {"calibration": 15, "evaluation": 5, "held_back": True}
    assert "held back" in report["notes"][-1] and report["final"] == report["baseline"]
    lone = qsurgeon.apply([], MODEL, calib=CALIB[[0, 0, 0]])
    assert lone.tflite and lone.report["final"] is None and "1 distinct" in lone.report["warnings"][0]


def test_a_result_worse_than_no_passes_or_past_max_drop_fails():
    worse = qsurgeon.apply([Squeeze()], MODEL, calib=CALIB, eval=EVAL)
    assert worse.report["passes"][0]["gain"] < 0 and "clearly worse" in worse.failures[0]
    assert "--max-drop allows 5" in qsurgeon.apply([], MODEL, calib=CALIB, max_drop=5).failures[0]
    assert qsurgeon.apply(["detach_decode"], MODEL, calib=CALIB, max_drop=5).ok
    with pytest.raises(Refused, match="--max-drop needs scores"):
        qsurgeon.apply([], MODEL, calib=CALIB, max_drop=5, score=False)


def test_float_damage_is_shown_apart_from_the_int8_effect():
    exact, rough = qsurgeon.apply([DetachDecode(), Blur()], MODEL, calib=CALIB, eval=EVAL).report["passes"]
    assert exact["float_change"] is None
    assert (
        rough["float_change"]["gain"] == pytest.approx(rough["float_score"] - 100)
        and rough["float_score"] < 99
    )
    assert abs(rough["int8_effect"]) < 1 and rough["declined"] == [
        {"site": "elsewhere", "reason": "it is fine"}
    ]


def test_leave_one_out_shows_that_either_of_two_passes_would_do():
    both = qsurgeon.apply(["split_concat", "detach_decode"], MODEL, calib=CALIB, eval=EVAL, ablate=True)
    first = both.report["passes"][0]
    assert first["gain"] > 20 and abs(first["ablation"]["gain"]) < 1
    (alone,) = qsurgeon.apply(["split_concat"], MODEL, calib=CALIB, eval=EVAL, ablate=True).report["passes"]
    assert alone["ablation"]["gain"] == alone["gain"]


def test_a_baseline_that_cannot_convert_does_not_stop_the_repair(tmp_path, monkeypatch):
    def picky(model, **options):
        if not model.has_tail:
            raise Refused("It overflows.")
        return real(model, **options)

    real = pipeline.convert
    monkeypatch.setattr(pipeline, "convert", picky)
    report = qsurgeon.apply(["detach_decode"], MODEL, calib=CALIB, eval=EVAL, output=tmp_path).report
    assert report["baseline"] is None and report["final"] > 95 and "It overflows" in report["notes"][-1]


def test_a_conversion_bug_is_a_failed_check_and_writes_nothing(tmp_path, monkeypatch):
    def wrong(*args):
        raise CheckFailed("Conversion to float TFLite changed the output.")

    monkeypatch.setattr(pipeline, "check_lowering", wrong)
    with pytest.raises(CheckFailed):
        qsurgeon.apply([], MODEL, calib=CALIB, score=False, output=tmp_path / "out")
    assert not names(tmp_path)


def test_float_io_is_one_drop_in_file_and_the_earlier_tail_goes(tmp_path):
    qsurgeon.apply(["detach_decode"], MODEL, calib=CALIB, score=False, output=tmp_path)
    result = qsurgeon.apply(["detach_decode"], MODEL, calib=CALIB, eval=EVAL, io="float", output=tmp_path)
    assert names(tmp_path) == FILES - {"tail.onnx", "tail.tflite"} and result.report["final"] > 95
    outputs = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(
        x=EVAL[:1].transpose(0, 2, 3, 1)
    )
    np.testing.assert_array_equal(outputs["y"], result.run(EVAL[0])["y"])
    assert [value.name for value in onnx.load(tmp_path / "model.onnx").graph.output] == ["y"]


def test_every_format_is_written_scored_and_runs_with_the_tail_that_the_manifest_names(tmp_path):
    recipe = ["detach_decode", "equalize_channels"]
    report = qsurgeon.apply(recipe, MODEL, calib=CALIB, eval=EVAL, formats=True, output=tmp_path).report
    assert len(report["formats"]) == 7 and all(entry["score"] > 95 for entry in report["formats"])
    assert all((tmp_path / entry["file"]).stat().st_size == entry["size"] for entry in report["formats"])
    expected = Session(MODEL)({"x": EVAL[:1]})["y"]
    for entry in read(tmp_path, "manifest.json")["formats"].values():
        body = TfliteRunner((tmp_path / entry["tflite"]).read_bytes())({"x": EVAL[:1]})
        found = Session(onnx.load(tmp_path / entry["tail"]))(body)["y"]
        np.testing.assert_allclose(found[:, 4:], expected[:, 4:], atol=0.05)


def test_a_target_shows_the_passes_that_it_added():
    report = qsurgeon.apply([], MODEL, calib=CALIB, score=False, target="tidl").report
    assert report["passes"] and all(entry["for_target"] for entry in report["passes"])
    assert report["target"]["target"] == "tidl" and report["target"]["method"]


def test_the_input_is_never_overwritten_and_a_bad_model_leaves_the_folder_whole(tmp_path):
    qsurgeon.apply([], MODEL, calib=CALIB, score=False, output=tmp_path / "out")
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    (tmp_path / "cut.onnx").write_bytes(MODEL.SerializeToString()[:900])
    for model, message in (("out/model.onnx", "its own input"), ("cut.onnx", "cut short")):
        with pytest.raises(Refused, match=message):
            qsurgeon.apply([], tmp_path / model, calib=CALIB, output=tmp_path / "out")
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_mistyped_keyword_is_refused():
    with pytest.raises(Refused, match=re.escape("no option 'input_shap'")):
        qsurgeon.apply([], MODEL, input_shap="1,3,8,8")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("net (float[1,4] x, float[1,4] z) => (float[1,4] y) { y = Add(x, z) }", {}),
        ("net (uint8[1,3,8,8] x) => (float[] y) { f = Cast<to=1>(x) y = Conv(f, w) }", {"io": "uint8"}),
        ("net (float[2,8,8,3] x) => (float[] y) { f = Transpose<perm=[0,3,1,2]>(x) y = Conv(f, w) }", {}),
        ("net (float[1,3,8,8] x) => (int64[] y) { a = Conv(x, w) y = ArgMax<axis=1>(a) }", {}),
        ("net (float[1,3,8,8] x) => (float[] y) { y = Conv(x, w) }", {"format": "int16"}),
        ("net (float[1,3,8,8] x) => (float[] y) { y = Conv(x, w) }", {"format": "dynamic"}),
    ],
)
def test_unusual_models_and_formats_go_through_the_default_recipe_to_a_page(tmp_path, text, options):
    model = parse(text, w=(4, 3, 1, 1))
    body = intake(model).model.body
    samples = [noise(body, seed) for seed in range(12)]
    report = qsurgeon.apply("default", model, calib=samples, output=tmp_path, **options).report
    assert report["final"] > 90 and f"{report['final']:.2f}" in (tmp_path / "report.html").read_text()


def test_evaluation_samples_alone_score_only_the_float_model(tmp_path):
    report = qsurgeon.apply([Blur()], MODEL, eval=EVAL, output=tmp_path).report
    assert report["final"] is None and report["passes"][0]["float_change"]["gain"] < 0
