import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import CORPUS, needs_corpus

from qsurgeon.data.statistics import calibrate
from qsurgeon.graph.intake import intake
from qsurgeon.graph.runtime import noise
from qsurgeon.tflite.convert import check_lowering, convert
from qsurgeon.tflite.coverage import table
from qsurgeon.tflite.flatbuffer import read_program
from qsurgeon.tflite.prepare import prepare
from qsurgeon.tflite.run import deployed

ROOT = Path(__file__).parents[2]


def test_the_manual_lists_the_operators_that_the_code_has():
    assert table() in (ROOT / "docs" / "operators.md").read_text(), "run python -m qsurgeon.tflite.coverage"


def test_no_onnx_node_test_is_silently_wrong():
    script = runpy.run_path(str(ROOT / "benchmarks" / "node_tests.py"))
    verdicts = {case.name: script["judge"](case)[0] for case in script["cases"]()}
    assert [name for name, verdict in verdicts.items() if verdict == "wrong"] == []
    assert Counter(verdicts.values())["matched"] > 350


@needs_corpus
@pytest.mark.parametrize("name", ["yolox_relu_scatter", "nanodet_m", "rtmdet_nano", "selfie_segmentation"])
def test_real_models_become_full_int8(name):
    case = yaml.safe_load((CORPUS / "cases.yaml").read_text())[name]
    shape = (1, *case["size"], 3) if case.get("layout") == "nhwc" else (1, 3, *case["size"])
    model = intake(CORPUS / "models" / f"{name}.onnx", shape).model
    prepare(model)
    feed = noise(model.body)
    check_lowering(model, feed)
    calibrate(model, [feed])
    content = convert(model)
    assert {tensor.dtype.name for tensor in read_program(content)[1]} == {"int8", "int32"}
    outputs = deployed(content, model)(feed)
    assert tuple(outputs) == model.tail.outputs
    assert all(np.isfinite(value).all() for value in outputs.values())
