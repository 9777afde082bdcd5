"""Small detection heads with the decodes that exporters write, on a 64x96 image."""

import numpy as np
from helpers import load

from qsurgeon.graph.ir import ints

HEIGHT, WIDTH = 64, 96
CELLS = 8 * 12
GRID = np.stack(np.meshgrid(np.arange(12.0), np.arange(8.0))).reshape(1, 2, CELLS)
BOXES = """d = Relu(raw4) lt, rb = Split<axis=1, num_outputs=2>(d) a = Sub(grid, lt) b = Add(grid, rb)
    corners = Concat<axis=1>(a, b) boxes = Mul(strides, corners) scores = Sigmoid(raw3) """
DECODES = {
    "plain": "s = Sigmoid(raw4) px = Mul(s, size) scores = Sigmoid(raw3) y = Concat<axis=1>(px, scores)",
    "distances": BOXES + "j = Concat<axis=1>(boxes, scores) y = Transpose<perm=[0,2,1]>(j)",
    "divided": BOXES
    + "wide = Sub(boxes, pi) both = Concat<axis=2>(boxes, wide) unit = Div(both, sizes) y = Identity(unit)",
    "pose": BOXES
    + """k = Reshape(raw6, points) kxy, kv = Split<axis=2>(k, two_one) moved = Add(kxy, grid)
        px = Mul(moved, strides) seen = Sigmoid(kv) kj = Concat<axis=2>(px, seen) kp = Reshape(kj, rows)
        y = Concat<axis=1>(boxes, scores, kp)""",
    "masks": BOXES + "y = Concat<axis=1>(boxes, scores, raw6)",
    "rotated": BOXES + "t = Sigmoid(raw1) angle = Mul(t, pi) y = Concat<axis=1>(boxes, angle, scores)",
}


def head(decode, outputs="", **constants):
    """`decode` turns `rawN`, of shape [1, N, cells], into `y`."""
    decode = DECODES.get(decode, decode)
    counts = [n for n in (1, 2, 3, 4, 6, 7) if f"raw{n}" in decode]
    layers = " ".join(f"c{n} = Conv<strides=[8,8]>(x, w{n}) raw{n} = Reshape(c{n}, flat)" for n in counts)
    return load(
        f"g (float[1,3,{HEIGHT},{WIDTH}] x) => (float[1,m,n] y{outputs}) {{ {layers} {decode} }}",
        **{f"w{n}": (n, 3, 2, 2) for n in counts},
        flat=ints(1, -1, CELLS), points=ints(1, 2, 3, CELLS), rows=ints(1, 6, CELLS), two_one=ints(2, 1),
        grid=GRID, strides=np.repeat([8.0, 7.0], CELLS // 2), size=np.float32(WIDTH), pi=np.float32(np.pi),
        sizes=np.float32([WIDTH, HEIGHT] * 2).reshape(4, 1), **constants,
    )  # fmt: skip


def in_place(rows=((0, 1), (2, 3))):
    """`out[:, :2] = (out[:, :2] + grid) * stride`, then `out[:, 2:4] = exp(out[:, 2:4]) * stride`."""
    decode = """scores = Sigmoid(raw3) out = Concat<axis=1>(raw4, scores)
        a = Slice(out, i0, i2, i1) b = Add(a, grid) xy = Mul(b, strides) half = ScatterND(out, first, xy)
        c = Slice(half, i2, i4, i1) e = Exp(c) wh = Mul(e, strides) y = ScatterND(half, second, wh)"""
    first, second = (np.array([[(0, row) for row in pair]], np.int64) for pair in rows)
    return head(decode, first=first, second=second, **{f"i{n}": ints(n) for n in (0, 1, 2, 4)})
