import json

import numpy as np
import pytest
from heads import head, in_place
from helpers import CORPUS, needs_corpus, parse

from qsurgeon.commands.diagnose import diagnose
from qsurgeon.demo_data import DETECTOR
from qsurgeon.demo_data.shapes import draw
from qsurgeon.diagnosis import stages
from qsurgeon.diagnosis.findings import after_passes
from qsurgeon.errors import CheckFailed
from qsurgeon.graph.proto import to_proto

DEPTH = 5


def pictures(count=16, size=(16, 16), seed=0):
    """Smooth, so that they do not pass for noise."""
    coarse = np.random.default_rng(seed).normal(size=(count, 3, size[0] // 4, size[1] // 4))
    return coarse.repeat(4, 2).repeat(4, 3).astype(np.float32)


def chain(plant=None, layer=0, seed=0, silu=False):
    """Convs `z0`.. with activations `a0`... `plant` edits the weights and biases around one layer."""
    random = np.random.default_rng(seed)
    weights = [random.normal(size=(8, 8 if i else 3, 3, 3)) / (6 if i else 5) for i in range(DEPTH + 1)]
    biases = [np.zeros(8) for _ in weights]
    if plant:
        plant(weights, biases, layer)
    lines, tensor = [], "x"
    for i in range(DEPTH):
        activation = f"g{i} = Sigmoid(z{i}) a{i} = Mul(z{i}, g{i})" if silu else f"a{i} = Relu(z{i})"
        lines.append(f"z{i} = Conv<pads=[1,1,1,1]>({tensor}, w{i}, b{i}) {activation}")
        tensor = f"a{i}"
    lines.append(f"y = Conv<pads=[1,1,1,1]>({tensor}, w{DEPTH}, b{DEPTH})")
    constants = {f"w{i}": w for i, w in enumerate(weights)} | {f"b{i}": b for i, b in enumerate(biases)}
    return parse(f"g (float[1,3,16,16] x) => (float[1,8,16,16] y) {{ {' '.join(lines)} }}", **constants)


def wide_channel(weights, biases, layer):
    weights[layer][0] = 150 * np.abs(weights[layer][0])
    weights[layer + 1][:, 0] /= 150


def narrow_weights(weights, biases, layer):
    """A channel that is always zero, read with huge weights that crowd out the others."""
    weights[layer - 1][0] = 0
    weights[layer][:, 0] = 40


def long_tail(weights, biases, layer):
    biases[layer][0] = -200


def test_a_healthy_model_raises_no_alarm(tmp_path):
    result = diagnose(chain(), calib=pictures(), output=tmp_path / "out")
    assert result.ok and not result.alarms
    assert [stage.name for stage in result.stages] == [
        "original ONNX", "normalised ONNX", "float TFLite", "int8 weights only", "full int8",
    ]  # fmt: skip
    assert result.stages[2].score == pytest.approx(100, abs=1e-3)
    assert 97 < result.stages[4].score < result.stages[3].score < 100
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert [row["tensor"] for row in report["tensors"]] == ["x", *(f"a{i}" for i in range(DEPTH)), "y"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("plant", "kind", "fix"),
    [
        (wide_channel, "uneven channels", "equalize_channels"),
        (narrow_weights, "weight error", "refit_weights"),
    ],
)
def test_a_planted_fault_is_found(plant, kind, fix, seed):
    layer = int(np.random.default_rng(seed).integers(1, DEPTH))
    result = diagnose(chain(plant, layer, seed), calib=pictures())
    first = result.findings[0]
    assert (first.kind, first.fix, first.alarm, first.tensors[0]) == (kind, fix, True, f"a{layer}")
    assert result.places[0].tensor == f"a{layer}"
    assert fix in first.message
    assert result.stages[3].score < 90 < result.stages[2].score


def test_a_wasted_negative_tail():
    result = diagnose(chain(long_tail, 2, silu=True), calib=pictures())
    assert result.stages[4].score < 97 < result.stages[3].score
    first = result.findings[0]
    assert (first.kind, first.fix, first.tensors[0]) == ("negative tail", "clip_ranges", "z2")


def test_channels_below_one_step_are_counted():
    def drown(weights, biases, layer):
        weights[layer][0] *= 5000
        weights[layer + 1][:, 0] /= 5000

    (dead,) = (f for f in diagnose(chain(drown, 1), calib=pictures()).findings if f.kind == "dead channels")
    assert dead.message.startswith("Relu 'a1' has 7 of 8 channels")


def test_error_is_local_to_where_it_is_made_and_accumulates_after():
    rows = {row.tensor: row for row in diagnose(chain(wide_channel, 1), calib=pictures()).tensors}
    assert rows["a0"].accumulated < 0.03
    assert rows["a3"].local < 0.03 < 0.2 < rows["a3"].accumulated
    assert rows["x"].local * rows["x"].signal == pytest.approx(rows["x"].step / 12**0.5, rel=0.05)


@pytest.mark.parametrize("count", [0, 16])
@pytest.mark.parametrize("make", [lambda: head("distances"), lambda: head("pose"), in_place])
def test_scores_beside_pixels_come_first(make, count):
    calib = pictures(count, (64, 96)) if count else None
    first = diagnose(to_proto(make().body), calib=calib).findings[0]
    assert (first.kind, first.fix, first.alarm) == ("unlike values", "detach_decode", True)
    assert first.place.startswith("Concat") and "One int8 step is" in first.message


def test_a_recipe_is_applied_first():
    result = diagnose(to_proto(head("pose").body), ["detach_decode"], calib=pictures(16, (64, 96)))
    assert "unlike values" not in [finding.kind for finding in result.findings]


def test_a_coarse_box_step_is_given_in_pixels():
    model = head("s = Sigmoid(raw4) y = Mul(s, far)", far=np.float32(765))
    (finding,) = diagnose(to_proto(model.body)).findings
    assert finding.kind == "coarse boxes" and "about 3 pixels" in finding.message


def test_doubtful_calibration_data():
    repeated = diagnose(chain(), calib=pictures(1).repeat(20, 0))
    assert any(f.kind == "calibration" and "1 distinct sample" in f.message for f in repeated.alarms)
    unlike = diagnose(chain(), calib=pictures(), eval=20 * pictures(seed=1))
    assert {"calibration", "saturation"} <= {finding.kind for finding in unlike.alarms}


def test_a_conversion_bug_is_not_blamed_on_int8(monkeypatch):
    def broken(*_):
        raise CheckFailed("Conversion to float TFLite changed the float output 'y'.")

    monkeypatch.setattr(stages, "check_lowering", broken)
    result = diagnose(chain(wide_channel, 1), calib=pictures())
    assert result.findings[0].kind == "conversion" and not result.ok


@needs_corpus
@pytest.mark.parametrize(("case", "place"), [("yolov5n", "Concat"), ("yolox_relu_scatter", "ScatterND")])
def test_real_decodes_without_data(case, place):
    first, *others = diagnose(CORPUS / "models" / f"{case}.onnx").alarms
    assert [finding.kind for finding in others] == ["coarse boxes"]
    assert first.alarm and first.place.startswith(place)


def test_what_a_repair_clips_on_purpose_does_no_harm():
    calib = np.stack([draw(seed).image.transpose(2, 0, 1) for seed in range(16)]) / 255
    result = diagnose(DETECTOR, ["detach_decode", "equalize_channels", "clip_ranges"], calib=calib)
    assert result.stages[-1].score > 98 and result.places[0].harm < 2 and not result.alarms


def test_a_pass_that_has_run_is_not_offered_again():
    result = diagnose(chain(wide_channel, 1), ["refit_weights"], calib=pictures())
    assert result.findings[0].fix == "equalize_channels"
    again = after_passes(result.findings[0], ["equalize_channels"])
    assert again.fix is None and "has already run" in again.message and "Add" not in again.message
