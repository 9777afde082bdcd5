import json

import numpy as np
import onnx
import pytest
from helpers import parse

from qsurgeon.commands.cut import cut
from qsurgeon.errors import Refused
from qsurgeon.graph.runtime import Session


def model():
    proto = parse(
        """g (float[N,3,H,W] x, float[1] other) => (float[N,4,H,W] y) {
        conv = Conv(x, w) a, b = Split<axis=1, num_outputs=2>(conv) later = Conv(a, v)
        odd = vendor.Custom(later, other) y = Relu(odd) }""",
        w=(4, 3, 1, 1),
        v=(4, 2, 1, 1),
    )
    proto.opset_import.append(onnx.helper.make_opsetid("vendor", 1))
    proto.graph.node[1].name = "halves"
    return proto


def test_the_part_before_a_custom_node_runs(tmp_path):
    source = model()
    result = cut(source, ["halves", "conv"], output=tmp_path / "part.onnx", input_shape="1,3,5,6")
    part = onnx.load(tmp_path / "part.onnx")
    onnx.checker.check_model(part, full_check=True)
    assert source == model()
    assert [t.name for t in part.graph.initializer] == ["w"] and [i.name for i in part.graph.input] == ["x"]
    outputs = Session(part)({"x": np.ones((1, 3, 5, 6), np.float32)})
    assert list(outputs) == ["a", "b", "conv"] and (outputs["b"] == outputs["conv"][:, 2:]).all()
    described = json.loads((tmp_path / "part.onnx.json").read_text())
    assert described["outputs"][0]["shape"] == [1, 2, 5, 6] and result.removed == 3


def test_open_sizes_stay_open():
    assert cut(model(), "later").to_json()["outputs"][0]["shape"] == (-1, 4, -1, -1)


def test_refusals(tmp_path):
    with pytest.raises(Refused, match="Did you mean 'halves'"):
        cut(model(), "halfes")
    with pytest.raises(Refused, match="follows a custom node"):
        cut(model(), "odd")
    onnx.save(model(), path := tmp_path / "model.onnx")
    with pytest.raises(Refused, match="its own input"):
        cut(path, "conv", output=path)


def test_a_removed_part_can_be_cut_again_but_other_json_stays(tmp_path):
    part, described = tmp_path / "part.onnx", tmp_path / "part.onnx.json"
    for place in ("conv", "later"):
        cut(model(), place, output=part)
        assert json.loads(described.read_text())["outputs"][0]["name"] == place
        part.unlink()
    described.write_text('{"mine": 1}')
    with pytest.raises(Refused, match="already exists"):
        cut(model(), "conv", output=part)
    assert not part.exists() and described.read_text() == '{"mine": 1}'
