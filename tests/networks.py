"""Random small networks with uneven channels, and their error as real int8 files."""

import numpy as np
from helpers import load, samples_for
from hypothesis import strategies as st

from qsurgeon.data.statistics import calibrate
from qsurgeon.graph.runtime import Session
from qsurgeon.passes import Context
from qsurgeon.tflite.convert import convert
from qsurgeon.tflite.run import deployed

WIDTH = 8
ACTIVATIONS = {
    "silu": "{y}s = Sigmoid({x})\n{y} = Mul({y}s, {x})",
    "hardswish": "{y} = HardSwish({x})",
    "mish": "{y} = Mish({x})",
    "relu": "{y} = Relu({x})",
    "relu6": "{y} = Clip({x}, zero, six)",
    "leaky": "{y} = LeakyRelu<alpha=0.1>({x})",
    "linear": "{y} = Identity({x})",
    "gelu": "{y} = Gelu({x})",
    "tanh": "{y} = Tanh({x})",
}
# Each keeps the shape [1, 8, 8, 8].
BLOCKS = {
    "pointwise": "{y} = Conv({x}, point, bias)",
    "padded": "{y} = Conv<pads=[1,1,1,1]>({x}, full, bias)",
    "depthwise": "{y} = Conv<group=8, pads=[1,1,1,1]>({x}, depth, bias)",
    "grouped": "{y} = Conv<group=2>({x}, halves)",
    "residual": "{y}c = Conv({x}, point)\n{y} = Add({x}, {y}c)",
    "concat": "{y}c = Conv({x}, point, bias)\n{y}j = Concat<axis=1>({x}, {y}c)\n{y} = Conv({y}j, narrowing)",
    "split": "{y}a, {y}b = Split<axis=1, num_outputs=2>({x})\n{y}s = Add({y}a, {y}b)\n"
    "{y} = Concat<axis=1>({y}b, {y}s)",
    "shuffle": "{y}g = Reshape({x}, groups)\n{y}t = Transpose<perm=[0,2,1,3,4]>({y}g)\n"
    "{y} = Reshape({y}t, whole)",
    "maxpool": "{y} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({x})",
    "resample": "{y}p = AveragePool<kernel_shape=[2,2], strides=[2,2]>({x})\n"
    '{y} = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
    "({y}p, , , whole)",
    "upconv": "{y}p = Conv<strides=[2,2], pads=[1,1,1,1]>({x}, full)\n"
    "{y} = ConvTranspose<strides=[2,2]>({y}p, up, bias)",
    "excite": "{y}m = GlobalAveragePool({x})\n{y}c = Conv({y}m, point)\n{y}g = HardSigmoid({y}c)\n"
    "{y} = Mul({y}g, {x})",
    "tokens": "{y}t = Transpose<perm=[0,2,3,1]>({x})\n{y}m = MatMul({y}t, matrix)\n"
    "{y} = Transpose<perm=[0,3,1,2]>({y}m)",
}
chains = st.lists(st.sampled_from([*ACTIVATIONS, *BLOCKS]), max_size=5)


def network(steps, unevenness=30.0, outputs=("y",), seed=0):
    """A Conv whose channels differ that much in size, the named steps, and a Conv that evens them again."""
    random = np.random.default_rng(seed)
    sizes = np.geomspace(1, unevenness, WIDTH)
    lines, x = ["t = Conv<pads=[1,1,1,1]>(x, first, shift)"], "t"
    for index, step in enumerate(steps):
        lines.append((ACTIVATIONS | BLOCKS)[step].format(x=x, y=f"t{index}"))
        x = f"t{index}"
    declared = ", ".join(f"float[] {name}" for name in outputs)
    return load(
        f"g (float[1,3,8,8] x) => ({declared}) {{ {chr(10).join(lines)}\n y = Conv({x}, last) }}",
        seed=seed,
        first=random.normal(size=(WIDTH, 3, 3, 3)) / 5 * sizes[:, None, None, None],
        shift=random.normal(size=WIDTH) * sizes / 2,
        last=random.normal(size=(4, WIDTH, 1, 1)) / sizes[:, None, None],
        point=(8, 8, 1, 1),
        full=(8, 8, 3, 3),
        depth=(8, 1, 3, 3),
        halves=(8, 4, 1, 1),
        narrowing=(8, 16, 1, 1),
        up=(8, 8, 2, 2),
        matrix=(8, 8),
        bias=(8,),
        zero=np.float32(0),
        six=np.float32(6),
        groups=np.array([1, 2, 4, 8, 8]),
        whole=np.array([1, 8, 8, 8]),
    )


def after(model, *passes, count=24, per_channel=True):
    """A copy of the model after the passes, and the last one's outcome."""
    model, context = model.copy(), Context(samples_for(model, count), per_channel)
    for rewrite in passes:
        outcome = rewrite.run(model, context)
        model.body.prune()
    return model, outcome


def int8_error(original, model, format="int8"):
    """The RMS error of the real int8 file on samples it has not seen, relative to the signal."""
    model = model.copy()
    calibrate(model, samples_for(model, 24))
    run, reference = deployed(convert(model, format=format), model), Session(original.whole())
    pairs = np.array([(reference(s)["y"], run(s)["y"]) for s in samples_for(model, 24, seed=9)])
    return float(np.sqrt(np.mean((pairs[:, 0] - pairs[:, 1]) ** 2)) / pairs[:, 0].std())
