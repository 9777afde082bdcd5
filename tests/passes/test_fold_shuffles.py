import pytest
from helpers import load, ops
from hypothesis import given
from hypothesis import strategies as st
from rewriting import declined, rewritten

from qsurgeon.graph.ir import ints
from qsurgeon.passes.fold_shuffles import FoldShuffles

SHUFFLE = "r# = Reshape(c#, five) t# = Transpose<perm=[0,2,1,3,4]>(r#) s# = Reshape(t#, four)"
HALVES = {
    "slice": SHUFFLE + " k# = Slice(s#, zero, half, one) u# = Slice(s#, half, all, one)",
    "split": SHUFFLE + " k#, u# = Split<axis=1, num_outputs=2>(s#)",
    "gather": """r# = Reshape(c#, pairs) t# = Transpose<perm=[1,0,2]>(r#) s# = Reshape(t#, stack)
        k# = Gather(s#, first) u# = Gather(s#, second)""",
}


def stage(units=3, half=8, spelling="slice", end="y = Conv(s, dense)", outputs=""):
    """ShuffleNet units that all share one weight, then a last shuffle `s` and whatever reads it."""
    lines = ["a = Conv(x, wa) ka = Relu(a) b = Conv(x, wb) g = Sigmoid(b) kb = Mul(g, b)"]
    kept, made = "ka", "kb"
    for unit in map(str, range(units)):
        text = f"c# = Concat<axis=1>({kept}, {made}) {HALVES[spelling]} v# = Conv(u#, w, bias) n# = Relu(v#)"
        lines.append(text.replace("#", unit))
        kept, made = f"k{unit}", f"n{unit}"
    lines += [f"c = Concat<axis=1>({kept}, {made})", SHUFFLE.replace("#", ""), end]
    text = f"g (float[1,3,4,5] x) => (float[1,m,h,w] y{outputs}) {{ {' '.join(lines)} }}"
    both = 2 * half
    return load(
        text, wa=(half, 3, 1, 1), wb=(half, 3, 1, 1), w=(half, half, 1, 1), bias=(half,),
        dense=(4, both, 1, 1), wide=(4, both + 3, 1, 1), depthwise=(both, 1, 3, 3), offsets=(both,),
        slopes=(both, 1, 1), grouped=(4, half, 1, 1), five=ints(1, 2, half, 4, 5), four=ints(1, both, 4, 5),
        pairs=ints(half, 2, 20),
        stack=ints(2, 1, half, 4, 5), zero=ints(0), half=ints(half), all=ints(both), one=ints(1),
        first=ints(0)[0], second=ints(1)[0],
    )  # fmt: skip


def assert_only_contiguous_slices(model):
    body = model.body
    assert not {"Reshape", "Transpose", "Gather", "Split"} & set(ops(body))
    for concat in body.nodes("Concat"):
        cut = [node.inputs[0] for name in concat.inputs if (node := body.producer(name, "Slice"))]
        assert len(cut) == len(set(cut))
    assert all(body.value(node, 4) == 1 for node in body.nodes("Slice"))


@given(st.integers(0, 5), st.integers(2, 9), st.sampled_from(list(HALVES)))
def test_a_stage_keeps_one_slice_per_source_and_reader(units, half, spelling):
    after, outcome = rewritten(FoldShuffles(), stage(units, half, spelling))
    assert_only_contiguous_slices(after)
    assert len(outcome.matched) == units + 1


@pytest.mark.parametrize(
    "end",
    [
        "d = Conv<group=16>(s, depthwise, offsets) e = PRelu(d, slopes) y = Conv(e, dense)",
        "p = MaxPool<kernel_shape=[1,1]>(s) e = Relu(p) j = Concat<axis=1>(x, e) y = Conv(j, wide)",
        "p = GlobalAveragePool(s) e = Mul(s, p) q = Conv(e, dense) o = Conv(s, dense) y = Add(q, o)",
    ],
)
def test_the_order_is_carried_to_the_next_dense_conv(end):
    assert_only_contiguous_slices(rewritten(FoldShuffles(), stage(end=end))[0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"end": "y = Relu(s)"}, "the output 'y' needs its channels in their old order"),
        ({"end": "y = Conv<group=2>(s, grouped)"}, "Conv 'y' needs its channels in their old order"),
        ({"end": "y = Softmax<axis=1>(s)"}, "needs its channels in their old order"),
        ({"outputs": ", float[1,8,2,4,5] t1"}, "halfway through the shuffle"),
        ({"spelling": "gather", "outputs": ", float[1,8,4,5] a"}, "the output 'a'"),
    ],
)
def test_declines(change, reason):
    assert reason in declined(FoldShuffles(), stage(**change))
