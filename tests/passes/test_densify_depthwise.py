import pytest
from helpers import load, ops
from hypothesis import given
from hypothesis import strategies as st
from rewriting import declined, rewritten

from qsurgeon.passes.densify_depthwise import DensifyDepthwise


def separable(between="m = Identity(d)", outputs="", stride=1):
    text = f"""g (float[1,4,8,8] x) => (float[1,6,h,w] y{outputs}) {{
        d = Conv<group=4, pads=[1,1,1,1]>(x, w, b) {between} y = Conv<strides=[{stride},1]>(m, p, c) }}"""
    return load(text, w=(4, 1, 3, 3), b=(4,), p=(6, 4, 1, 1), c=(6,))


def test_a_separable_pair_merges_and_the_cost_is_stated():
    after, outcome = rewritten(DensifyDepthwise(), separable())
    assert ops(after.body) == ["Conv"]
    assert "3,840 to 13,824 MACs" in outcome.notes[0]
    assert "60 to 216 bytes" in outcome.notes[0]


@pytest.mark.parametrize(
    "change", [{"between": "m = Relu(d)"}, {"outputs": ", float[1,4,8,8] d"}, {"stride": 2}]
)
def test_pairs_that_cannot_merge_are_only_made_dense(change):
    after, _ = rewritten(DensifyDepthwise(), separable(**change))
    assert [conv.attrs["group"] for conv in after.body.nodes("Conv")] == [1, 1]


def test_declines_what_would_be_too_large():
    assert "max_megabytes" in declined(DensifyDepthwise(max_megabytes=1e-4), separable())


@given(st.integers(2, 4), st.integers(1, 3), st.integers(1, 3), st.booleans(), st.booleans())
def test_any_grouping_is_exact(groups, inputs, outputs, transposed, pointwise):
    op = "ConvTranspose" if transposed else "Conv"
    text = f"""g (float[1,{groups * inputs},7,7] x) => (float[1,c,h,w] y) {{
        d = {op}<group={groups}, strides=[2,1], pads=[1,0,1,1]>(x, w, b)
        y = {"Conv(d, p)" if pointwise else "Relu(d)"} }}"""
    weight = (groups * inputs, outputs, 3, 2) if transposed else (groups * outputs, inputs, 3, 2)
    model = load(text, w=weight, b=(groups * outputs,), p=(5, groups * outputs, 1, 1))
    after, _ = rewritten(DensifyDepthwise(), model)
    assert {node.attrs.get("group", 1) for node in after.body.nodes()} == {1}
