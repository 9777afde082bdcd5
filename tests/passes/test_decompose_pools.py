import pytest
from helpers import load, ops
from hypothesis import assume, given
from hypothesis import strategies as st
from rewriting import declined, rewritten

from qsurgeon.passes.decompose_pools import DecomposePools


def pool(op, attrs, size="1,2,24,24"):
    return load(f"g (float[{size}] x) => (float[n,c,h,w] y) {{ y = {op}<{attrs}>(x) }}")


def kernels(model):
    return [node.attrs["kernel_shape"] for node in model.body.nodes("MaxPool", "AveragePool")]


@pytest.mark.parametrize("outputs", ["", ", float[1,2,16,16] b"])
def test_parallel_pools_share_one_chain(outputs):
    model = load(f"""g (float[1,2,16,16] x) => (float[1,8,16,16] y{outputs}) {{
        c = MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>(x)
        a = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)
        b = MaxPool<kernel_shape=[9,9], pads=[4,4,4,4]>(x)
        y = Concat<axis=1>(x, a, b, c) }}""")
    after, outcome = rewritten(DecomposePools(), model)
    assert kernels(after) == [[3, 3]] * 6
    assert len(outcome.matched) == 3


def test_an_average_of_whole_tiles_is_split():
    after, _ = rewritten(DecomposePools(), pool("AveragePool", "kernel_shape=[12,8], strides=[12,8]"))
    assert ops(after.body) == ["AveragePool"] * 3
    assert kernels(after) == [[2, 2], [2, 2], [3, 2]]


@pytest.mark.parametrize(
    ("op", "attrs", "reason"),
    [
        ("MaxPool", "kernel_shape=[5,5], dilations=[2,2]", "dilated"),
        ("AveragePool", "kernel_shape=[5,5]", "whole 2x2 or 3x3 tiles"),
        ("AveragePool", "kernel_shape=[4,4], strides=[4,4], pads=[2,2,2,2]", "whole 2x2 or 3x3 tiles"),
    ],
)
def test_declines(op, attrs, reason):
    assert reason in declined(DecomposePools(), pool(op, attrs))


@given(st.data())
def test_any_max_pool_is_exact(data):
    kernel = [data.draw(st.integers(4, 9)), data.draw(st.integers(1, 9))]
    strides = [data.draw(st.integers(1, k)) for k in kernel]
    pads = [data.draw(st.integers(0, k - 1)) for k in kernel * 2]
    size = [data.draw(st.integers(2, 14)) for _ in kernel]
    assume(all(n + pads[i] + pads[i + 2] >= kernel[i] for i, n in enumerate(size)))
    ceil = int(data.draw(st.booleans()) and not any(pads))
    attrs = f"kernel_shape={kernel}, strides={strides}, pads={pads}, ceil_mode={ceil}"
    after, _ = rewritten(DecomposePools(), pool("MaxPool", attrs, f"1,2,{size[0]},{size[1]}"))
    assert max(map(max, kernels(after))) <= 3
