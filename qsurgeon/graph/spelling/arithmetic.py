"""Activations, normalisations and arithmetic, in the operators that have int8 kernels."""

import numpy as np

from qsurgeon.graph.ir import Graph, Node, Operand, ints, scalar
from qsurgeon.graph.ops import along_channels
from qsurgeon.graph.spelling.shapes import extras_used

SELU = (1.67326319, 1.05070102)
"""Its default alpha and gamma."""


def hard_sigmoid(graph: Graph, z: str, output: str, alpha: float = 1 / 6, beta: float = 0.5) -> str:
    scaled = graph.add("Mul", [z, scalar(alpha)], f"{output}/scaled")
    shifted = graph.add("Add", [scaled, scalar(beta)], f"{output}/shifted")
    return graph.define(output, "Clip", [shifted, scalar(0), scalar(1)])


def _hard_sigmoid(graph: Graph, node: Node) -> None:
    hard_sigmoid(
        graph, node.inputs[0], node.output, node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)
    )


def _hard_swish(graph: Graph, node: Node) -> None:
    z = node.inputs[0]
    graph.define(node.output, "Mul", [z, hard_sigmoid(graph, z, graph.fresh(f"{node.output}/gate"))])


def _swish(graph: Graph, node: Node) -> None:
    z = node.inputs[0]
    scaled = graph.add("Mul", [z, scalar(node.attrs.get("alpha", 1.0))], f"{node.output}/scaled")
    graph.define(node.output, "Mul", [z, graph.add("Sigmoid", [scaled], f"{node.output}/gate")])


def _mish_gate(graph: Graph, z: str, output: str) -> str:
    """tanh(softplus(z)) is 2 / (1 + p^2) - 1 for p = sigmoid(-z), in which every term is bounded."""
    p = graph.add("Sigmoid", [graph.add("Mul", [z, scalar(-1)], f"{output}/negated")], f"{output}/p")
    total = graph.add("Add", [graph.add("Mul", [p, p], f"{output}/p2"), scalar(1)], f"{output}/total")
    root = graph.add("Reciprocal", [graph.add("Sqrt", [total], f"{output}/root")], f"{output}/rsqrt")
    half = graph.add(
        "Add", [graph.add("Mul", [root, root], f"{output}/ratio"), scalar(-0.5)], f"{output}/half"
    )
    return graph.define(output, "Add", [half, half])


def _mish(graph: Graph, node: Node) -> None:
    z = node.inputs[0]
    graph.define(node.output, "Mul", [z, _mish_gate(graph, z, graph.fresh(f"{node.output}/gate"))])


def _tanh(graph: Graph, node: Node) -> None:
    if softplus := graph.producer(node.inputs[0], "Softplus"):
        _mish_gate(graph, softplus.inputs[0], node.output)


def _operand(graph: Graph, node: Node | None, value: float) -> str | None:
    """The variable of a binary node whose constant is about `value`."""
    pair = graph.with_constant(node) if node else None
    return pair[0] if pair and pair[1].size == 1 and np.isclose(pair[1].item(), value, rtol=1e-3) else None


def _erf(graph: Graph, node: Node) -> None:
    """z * (1 + erf(z / sqrt 2)) is 2 * Gelu(z), wherever the exporter put the half."""
    inner, add = node.inputs[0], graph.sole_consumer(node.output, "Add")
    z = _operand(graph, graph.producer(inner, "Div"), 2**0.5) or _operand(
        graph, graph.producer(inner, "Mul"), 0.5**0.5
    )
    product = graph.sole_consumer(add.output, "Mul") if add and _operand(graph, add, 1) else None
    if not (z and add and product):
        return
    other = product.inputs[product.inputs[0] == add.output]
    last = graph.sole_consumer(product.output, "Mul")
    if _operand(graph, graph.producer(other, "Mul"), 0.5) == z:
        graph.define(product.output, "Gelu", [z])
    elif last and (
        (other == z and _operand(graph, last, 0.5)) or (_operand(graph, product, 0.5) and z in last.inputs)
    ):
        graph.define(last.output, "Gelu", [z])


def _normalize(graph: Graph, x: str, axes: range, node: Node) -> str:
    name, along = node.output, ints(*axes)
    centred = graph.add("Sub", [x, graph.add("ReduceMean", [x, along], f"{name}/mean")], f"{name}/centred")
    square = graph.add("Mul", [centred, centred], f"{name}/square")
    variance = graph.add("ReduceMean", [square, along], f"{name}/variance")
    return _by_root(graph, centred, variance, node.attrs.get("epsilon", 1e-5), name)


def _by_root(graph: Graph, x: str, square: str, epsilon: float, name: str) -> str:
    """`x / sqrt(square + epsilon)`."""
    padded = graph.add("Add", [square, scalar(epsilon)], f"{name}/padded")
    factor = graph.add("Reciprocal", [graph.add("Sqrt", [padded], f"{name}/deviation")], f"{name}/factor")
    return graph.add("Mul", [x, factor], f"{name}/unit")


def _rms_norm(graph: Graph, node: Node) -> None:
    (x, scale), name = node.inputs, node.output
    rank = len(graph.shape(x))
    along = ints(*range(node.attrs.get("axis", -1) % rank, rank))
    square = graph.add("ReduceMean", [graph.add("Mul", [x, x], f"{name}/square"), along], f"{name}/mean")
    graph.define(name, "Mul", [_by_root(graph, x, square, node.attrs.get("epsilon", 1e-5), name), scale])


def _lp_norm(graph: Graph, node: Node) -> None:
    if node.attrs.get("p", 2) == 2:
        x, name, along = node.inputs[0], node.output, ints(node.attrs.get("axis", -1))
        total = graph.add("ReduceSum", [graph.add("Mul", [x, x], f"{name}/square"), along], f"{name}/total")
        graph.define(name, "Identity", [_by_root(graph, x, total, 1e-30, name)])  # zeros stay zeros


def _local_norm(graph: Graph, node: Node) -> None:
    """LRN with the usual exponents: s^-0.75 is r * sqrt(r) for r = 1 / sqrt(s)."""
    x, name, size, beta = node.inputs[0], node.output, node.attrs["size"], node.attrs.get("beta", 0.75)
    if beta not in (0.5, 0.75):
        return
    shape, pads = graph.shape(x), [(size - 1) // 2, 0, size // 2, 0]
    square = graph.add("Mul", [x, x], f"{name}/square")
    rows = graph.add("Reshape", [square, ints(shape[0], 1, shape[1], -1)], f"{name}/rows")
    mean = graph.add(
        "AveragePool", [rows], f"{name}/mean", kernel_shape=[size, 1], pads=pads, count_include_pad=1
    )
    mean = graph.add("Reshape", [mean, ints(*shape)], f"{name}/planes")
    energy = graph.add("Mul", [mean, scalar(node.attrs.get("alpha", 1e-4))], f"{name}/energy")
    result = _by_root(graph, x, energy, node.attrs.get("bias", 1.0), name)
    if beta == 0.75 and (product := graph.producer(result)):
        result = graph.add("Mul", [result, graph.add("Sqrt", product.inputs[1:], f"{name}/root")], name)
    graph.define(name, "Identity", [result])


def _softplus(graph: Graph, node: Node) -> None:
    """relu(z) + log(1 + exp(-|z|)), in which nothing overflows."""
    z, name = node.inputs[0], node.output
    decay = graph.add(
        "Exp", [graph.add("Neg", [graph.add("Abs", [z], f"{name}/abs")], f"{name}/neg")], f"{name}/exp"
    )
    bump = graph.add("Log", [graph.add("Add", [decay, scalar(1)], f"{name}/sum")], f"{name}/log")
    graph.define(name, "Add", [graph.add("Relu", [z], f"{name}/relu"), bump])


def _affine(graph: Graph, output: str, x: str, scale: Operand, shift: Operand) -> None:
    graph.define(output, "Add", [graph.add("Mul", [x, scale], f"{output}/scaled"), shift])


def _layer_norm(graph: Graph, node: Node) -> None:
    if not extras_used(graph, node):
        x, scale, shift = (*node.inputs, "")[:3]
        rank = len(graph.shape(x))
        unit = _normalize(graph, x, range(node.attrs.get("axis", -1) % rank, rank), node)
        _affine(graph, node.output, unit, scale, shift or scalar(0))


def _group_norm(graph: Graph, node: Node) -> None:
    x, scale, shift = node.inputs[0], graph.value(node, 1), graph.value(node, 2)
    if scale is None or shift is None:
        return
    shape = graph.shape(x)
    if groups := node.attrs.get("num_groups"):
        grouped = graph.add("Reshape", [x, ints(shape[0], groups, -1)], f"{node.output}/groups")
        unit = graph.add(
            "Reshape", [_normalize(graph, grouped, range(2, 3), node), ints(*shape)], f"{x}/unit"
        )
    else:
        unit = _normalize(graph, x, range(2, len(shape)), node)
    scale, shift = (along_channels(np.repeat(v, shape[1] // v.size), len(shape)) for v in (scale, shift))
    _affine(graph, node.output, unit, scale, shift)


def _batch_norm(graph: Graph, node: Node) -> None:
    if graph.variables(node) == [node.inputs[0]] and not node.attrs.get("training_mode"):
        rank = len(graph.shape(node.output))
        scale, shift, mean, variance = (along_channels(graph.constants[n], rank) for n in node.inputs[1:])
        scale = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        _affine(graph, node.output, node.inputs[0], scale, shift - mean * scale)


def _sum(graph: Graph, node: Node) -> None:
    total = node.inputs[0]
    for term in node.inputs[1:]:
        total = graph.add("Add", [total, term], f"{node.output}/sum")
    graph.define(node.output, "Mul", [total, scalar(1 / len(node.inputs) if node.op == "Mean" else 1)])


def _reduce_norm(graph: Graph, node: Node) -> None:
    x, name = node.inputs[0], node.output
    if node.op == "ReduceL1":
        terms = graph.add("Abs", [x], f"{name}/abs")
    else:
        terms = graph.add("Mul", [x, x], f"{name}/square")
    total = graph.add("ReduceSum", [terms, *node.inputs[1:]], f"{name}/total", **node.attrs)
    graph.define(name, "Sqrt" if node.op == "ReduceL2" else "Identity", [total])


def _elu(graph: Graph, node: Node) -> None:
    """TFLite's ELU has no alpha. Elu is `alpha * elu(z) + (1 - alpha) * relu(z)`, and Selu a multiple."""
    z, name = node.inputs[0], node.output
    alpha, gamma = SELU if node.op == "Selu" else (1.0, 1.0)
    alpha, gamma = node.attrs.get("alpha", alpha), node.attrs.get("gamma", gamma)
    if (node.op, alpha) != ("Elu", 1):
        terms = [
            graph.add("Mul", [graph.add(op, [z], f"{name}/{op.lower()}"), scalar(gamma * share)], name)
            for op, share in (("Elu", alpha), ("Relu", 1 - alpha))
        ]
        graph.define(name, "Add", terms)


def _celu(graph: Graph, node: Node) -> None:
    alpha, name = node.attrs.get("alpha", 1.0), node.output
    if alpha > 0:
        scaled = graph.add("Mul", [node.inputs[0], scalar(1 / alpha)], f"{name}/scaled")
        graph.define(name, "Mul", [graph.add("Elu", [scaled], f"{name}/elu"), scalar(alpha)])


def _is_float(graph: Graph, node: Node) -> bool:
    return graph.types[node.output].dtype == np.float32


def _sub(graph: Graph, node: Node) -> None:
    if _is_float(graph, node) and (value := graph.value(node, 1)) is not None:
        graph.define(node.output, "Add", [node.inputs[0], -value])


def _div(graph: Graph, node: Node) -> None:
    x, divisor = node.inputs
    value = graph.value(node, 1)
    if _is_float(graph, node) and value is not None and value.all():
        graph.define(node.output, "Mul", [x, np.asarray(1 / value)])
    elif graph.producer(divisor, "Sqrt"):
        graph.define(node.output, "Mul", [x, graph.add("Reciprocal", [divisor], f"{divisor}/inverse")])


def _pow(graph: Graph, node: Node) -> None:
    x, exponent = node.inputs[0], graph.value(node, 1)
    if exponent is None or len(np.unique(exponent)) != 1 or graph.shape(x) != graph.shape(node.output):
        return
    power = exponent.flat[0]
    if power in (1, 2, 3, 4) or (power in (-1, -2) and _is_float(graph, node)):
        result = x
        for _ in range(abs(int(power)) - 1):
            result = graph.add("Mul", [result, x], f"{node.output}/power")
        graph.define(node.output, "Identity" if power > 0 else "Reciprocal", [result])
    elif power == 0.5:
        graph.define(node.output, "Sqrt", [x])
    elif power == -0.5:
        graph.define(node.output, "Reciprocal", [graph.add("Sqrt", [x], f"{node.output}/root")])


def _clip(graph: Graph, node: Node) -> None:
    if _is_float(graph, node) and graph.variables(node) == [node.inputs[0]]:
        low, high = (
            scalar(default if value is None or abs(value.item()) > 1e38 else value.item())
            for value, default in ((graph.value(node, 1), -np.inf), (graph.value(node, 2), np.inf))
        )
        if (low, high) == (0, np.inf):
            graph.define(node.output, "Relu", node.inputs[:1])
        else:
            graph.update(node, {1: low, 2: high})


def _prelu(graph: Graph, node: Node) -> None:
    slope = graph.value(node, 1)
    if slope is not None and len(np.unique(slope)) == 1:
        graph.define(node.output, "LeakyRelu", node.inputs[:1], alpha=float(slope.flat[0]))


COMPOSITE = {
    "BatchNormalization": _batch_norm,
    "Celu": _celu,
    "Elu": _elu,
    "Erf": _erf,
    "GroupNormalization": _group_norm,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "LRN": _local_norm,
    "Mean": _sum,
    "Mish": _mish,
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _reduce_norm),
    "RMSNormalization": _rms_norm,
    "Selu": _elu,
    "Sum": _sum,
    "Swish": _swish,
    "Tanh": _tanh,
}
RULES = {"Clip": _clip, "Div": _div, "Pow": _pow, "PRelu": _prelu, "Softplus": _softplus, "Sub": _sub}
