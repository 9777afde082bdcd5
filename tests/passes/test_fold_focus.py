import pytest
from helpers import load, ops
from hypothesis import given
from hypothesis import strategies as st
from rewriting import declined, rewritten

from qsurgeon.graph.ir import ints
from qsurgeon.passes.fold_focus import FoldFocus

CORNERS = [(0, 0), (1, 0), (0, 1), (1, 1)]


def focus(corners=CORNERS, conv="pads=[1,1,1,1]", weight=(4, 12, 3, 3), outputs="", step=(2, 2)):
    slices = "\n".join(f"s{i} = Slice(x, at{i}, end, axes, step)" for i in range(len(corners)))
    text = f"""g (float[1,3,12,18] x) => (float[1,4,h,w] y{outputs}) {{ {slices}
        f = Concat<axis=1>({", ".join(f"s{i}" for i in range(len(corners)))})
        y = Conv<{conv}>(f, w) }}"""
    starts = {f"at{i}": ints(*corner) for i, corner in enumerate(corners)}
    return load(text, w=weight, end=ints(99, 99), axes=ints(2, 3), step=ints(*step), **starts)


def test_focus_becomes_one_strided_conv():
    after, _ = rewritten(FoldFocus(), focus())
    (conv,) = after.body.nodes()
    assert [conv.attrs[key] for key in ("kernel_shape", "strides", "pads")] == [[6, 6], [2, 2], [2] * 4]


@pytest.mark.parametrize(
    "spelling",
    [
        "f = SpaceToDepth<blocksize=2>(i)",
        "r = Reshape(i, blocks) t = Transpose<perm=[0,1,3,5,2,4]>(r) f = Reshape(t, stacked)",
    ],
)
def test_other_spellings_after_a_channels_last_input(spelling):
    text = f"""g (float[1,8,8,3] x) => (float[1,4,4,4] y) {{
        i = Transpose<perm=[0,3,1,2]>(x) {spelling} y = Conv(f, w) }}"""
    model = load(text, w=(4, 12, 1, 1), blocks=ints(1, 3, 4, 2, 4, 2), stacked=ints(1, 12, 4, 4))
    assert ops(rewritten(FoldFocus(), model)[0].body) == ["Transpose", "Conv"]


def test_the_stacked_tensor_stays_if_it_is_an_output():
    after, _ = rewritten(FoldFocus(), focus(outputs=", float[1,12,6,9] f"))
    assert after.body.nodes("Conv")[0].inputs[0] == "x"


def test_declines():
    assert "grouped" in declined(FoldFocus(), focus(conv="group=2", weight=(4, 6, 3, 3)))
    assert "dilated" in declined(FoldFocus(), focus(conv="dilations=[2,2]"))
    text = "g (float[1,3,8,8] x) => (float[1,4,4,4] y) { f = Reshape(x, s) y = Conv(f, w) }"
    assert "not a regular" in declined(FoldFocus(), load(text, s=ints(1, 12, 4, 4), w=(4, 12, 1, 1)))


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2)), min_size=2, max_size=6, unique=True),
    st.lists(st.integers(0, 2), min_size=4, max_size=4),
    st.integers(1, 2),
    st.integers(1, 3),
)
def test_any_choice_of_corners_is_exact(corners, pads, stride, kernel):
    model = focus(
        corners, f"pads={pads}, strides=[{stride},1]", (4, 3 * len(corners), kernel, 2), step=(2, 3)
    )
    assert ops(rewritten(FoldFocus(), model)[0].body) == ["Conv"]
