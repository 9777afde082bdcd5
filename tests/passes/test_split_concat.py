import numpy as np
import pytest
from heads import CELLS, head, in_place
from helpers import load, ops, samples_for
from hypothesis import given
from hypothesis import strategies as st
from rewriting import declined, rewritten

from qsurgeon.graph.ir import ints
from qsurgeon.graph.origins import origins
from qsurgeon.passes.split_concat import SplitConcat


def sizes(model):
    return sorted(int(np.prod(model.body.shape(name))) // CELLS for name in model.body.outputs)


@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize(
    ("decode", "expected"), [("plain", [3, 4]), ("distances", [3, 4]), ("pose", [5, 8]), ("masks", [3, 4, 6])]
)
def test_each_kind_gets_an_output(decode, expected, count):
    model = head(decode)
    after, outcome = rewritten(SplitConcat(), model, samples_for(model, count))
    assert sizes(after) == expected
    assert outcome.matched[-1].startswith("Concat '")
    assert set(ops(after.tail)) <= {"Concat", "Gather"}


def test_levels_stay_together():
    model = head("""s = Sigmoid(raw7) a, p = Split<axis=1>(s, cut) near = Mul(a, size)
        l1 = Concat<axis=1>(near, p)
        b = Sigmoid(raw4) far = Mul(b, large) q = Sigmoid(raw3) l2 = Concat<axis=1>(far, q)
        y = Concat<axis=2>(l1, l2)""", cut=ints(4, 3), large=np.float32(400))  # fmt: skip
    after, _ = rewritten(SplitConcat(), model, samples_for(model, 4))
    assert sorted(after.body.shape(n) for n in after.body.outputs) == [(1, 3, 2 * CELLS), (1, 4, 2 * CELLS)]


def test_in_place_decode_reads_nothing_from_a_tensor_with_pixels():
    after, _ = rewritten(SplitConcat(), in_place())
    body = after.body
    assert origins(body, body.nodes("Exp")[0].inputs[0]) == ["c4"]
    assert "scores" in body.outputs


def test_other_outputs_are_untouched():
    after, _ = rewritten(SplitConcat(), head("masks", ", float[1,6,8,12] c6, float[1,3,96] scores"))
    assert {"c6", "scores"} < set(after.body.outputs)


def test_declines():
    assert "alike" in declined(
        SplitConcat(), head("a = Sigmoid(raw3) b = Sigmoid(raw4) y = Concat<axis=1>(a, b)")
    )
    read = head(
        "s = Sigmoid(raw3) b = Mul(s, size) y = Concat<axis=1>(b, s) z = Tanh(y)", ", float[1,6,96] z"
    )
    assert "also reads" in declined(SplitConcat(), read)
    overlapping = head(
        "u = Sigmoid(raw2) y = ScatterND(raw4, at, u)", at=np.array([[(0, 1), (0, 1)]], np.int64)
    )
    assert "overlap" in declined(SplitConcat(), overlapping)


@given(
    st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=3),
    st.integers(1, 3),
    st.permutations([0, 1, 2, 3]),
    st.booleans(),
)
def test_any_join_is_split_exactly(extra, axis, perm, flatten):
    parts = [(2, True), (1, False), *extra]
    inputs, lines = [], []
    for index, (size, pixels) in enumerate(parts):
        shape = [size if a == axis else n for a, n in enumerate((1, 2, 3, 4))]
        inputs.append(f"float{shape} x{index}")
        lines.append(f"s{index} = Sigmoid(x{index})" + pixels * f" p{index} = Mul(s{index}, size)")
    names = ", ".join(f"{'p' if pixels else 's'}{index}" for index, (_, pixels) in enumerate(parts))
    text = f"""g ({", ".join(inputs)}) => (float[{"a,b" if flatten else "a,b,c,d"}] y) {{ {" ".join(lines)}
        j = Concat<axis={axis}>({names}) t = Transpose<perm={list(perm)}>(j)
        y = {"Reshape(t, flat)" if flatten else "Identity(t)"} }}"""
    after, _ = rewritten(SplitConcat(), load(text, size=np.float32(640), flat=ints(1, -1)))
    body = after.body
    assert sorted({name[0] for name in origins(body, out)}.pop() for out in body.outputs) == ["p", "s"]
    assert all(len({name[0] for name in origins(body, out)}) == 1 for out in body.outputs)
