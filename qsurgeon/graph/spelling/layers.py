"""Convolutions, pools and matrix products, with every attribute stated."""

import re
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from qsurgeon.graph.ir import Graph, Node, Operand, ints
from qsurgeon.graph.spelling.shapes import extras_used


def _window(graph: Graph, node: Node) -> None:
    x, weight = node.inputs[0], graph.value(node, 1)
    sizes, pool = graph.shape(x)[2:], node.op.endswith("Pool")
    if len(sizes) > 2 or extras_used(graph, node) or (not pool and weight is None):
        return
    ones = [1] * len(sizes)
    attrs: dict[str, Any] = {"strides": ones, "dilations": ones, "pads": [0, 0] * len(sizes), **node.attrs}
    operands: list[Operand] = list(node.inputs[1:])
    if weight is not None:
        attrs = {"group": 1, **attrs, "kernel_shape": list(weight.shape[2:])}
        bias = (*node.inputs, "")[2] or np.zeros(graph.shape(node.output)[1], np.float32)
        operands = [node.inputs[1] if len(sizes) == 2 else weight[:, :, None], bias]
    defaults: dict[str, dict[str, Any]] = {
        "ConvTranspose": {"output_padding": [0] * len(sizes)},
        "Conv": {},
        "MaxPool": {"ceil_mode": 0},
    }
    attrs = {**defaults.get(node.op, {"ceil_mode": 0, "count_include_pad": 0}), **attrs}
    _state_pads(attrs, sizes, graph.shape(node.output)[2:], node.op == "ConvTranspose")
    if node.op == "AveragePool" and tuple(attrs["kernel_shape"]) == sizes and not any(attrs["pads"]):
        _global_pool(graph, node)
        return
    if len(sizes) == 2:
        graph.define(node.output, node.op, [x, *operands], **attrs)
        return
    for key, fill in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("output_padding", 0)):
        if key in attrs:
            attrs[key] = [fill, *attrs[key]]
    attrs["pads"] = [0, attrs["pads"][0], 0, attrs["pads"][1]]
    row = graph.add("Reshape", [x, ints(*graph.shape(x)[:2], 1, *sizes)], f"{x}/row")
    result = graph.add(node.op, [row, *operands], f"{node.output}/row", **attrs)
    graph.define(node.output, "Reshape", [result, ints(*graph.shape(node.output))])


def _state_pads(attrs: dict[str, Any], before: Sequence[int], after: Sequence[int], transposed: bool) -> None:
    mode = attrs.pop("auto_pad", "NOTSET")
    if attrs.pop("output_shape", None) is None and not mode.startswith("SAME"):
        return
    small, large = (before, after) if transposed else (after, before)
    reach = (np.array(attrs["kernel_shape"]) - 1) * attrs["dilations"] + 1
    total = (np.array(small) - 1) * attrs["strides"] + reach + attrs.get("output_padding", 0) - large
    if transposed:
        attrs["output_padding"] = (attrs["output_padding"] - np.minimum(total, 0)).tolist()
    total = np.maximum(total, 0)
    first = total // 2 if mode == "SAME_UPPER" else total - total // 2
    attrs["pads"] = [*first.tolist(), *(total - first).tolist()]


def _global_pool(graph: Graph, node: Node) -> None:
    axes = ints(*range(2, len(graph.shape(node.output))))
    op = "ReduceMean" if node.op.endswith("AveragePool") else "ReduceMax"
    graph.define(node.output, op, [node.inputs[0], axes], keepdims=1)


def _gemm(graph: Graph, node: Node) -> None:
    x, other, bias = (*node.inputs, "")[:3]
    alpha, beta = (np.float32(node.attrs.get(key, 1)) for key in ("alpha", "beta"))
    weight, offset = graph.value(node, 1), graph.value(node, 2)
    if node.attrs.get("transA"):
        x = graph.add("Transpose", [x], f"{x}/transposed", perm=[1, 0])
    product = graph.fresh(f"{node.output}/product") if bias else node.output
    if weight is not None:
        weight = alpha * (weight if node.attrs.get("transB") else weight.T)
        graph.define(product, "Gemm", [x, weight, np.zeros(len(weight), np.float32)], transB=1)
    else:
        if node.attrs.get("transB"):
            other = graph.add("Transpose", [other], f"{other}/transposed", perm=[1, 0])
        graph.define(product, "Mul", [graph.add("MatMul", [x, other], f"{product}/raw"), np.array(alpha)])
    if bias:
        term = graph.add("Mul", [bias, np.array(beta)], f"{bias}/scaled") if offset is None else beta * offset
        graph.define(node.output, "Add", [product, term])


def _matmul(graph: Graph, node: Node) -> None:
    x, weight = node.inputs[0], graph.value(node, 1)
    if weight is None or weight.dtype != np.float32 or weight.ndim < 2 or np.prod(weight.shape[:-2]) != 1:
        return
    weight = weight.reshape(weight.shape[-2:]).T
    rows = graph.add("Reshape", [x, ints(-1, graph.shape(x)[-1])], f"{x}/rows")
    result = graph.add(
        "Gemm", [rows, weight, np.zeros(len(weight), np.float32)], f"{node.output}/rows", transB=1
    )
    graph.define(node.output, "Reshape", [result, ints(*graph.shape(node.output))])


def _einsum(graph: Graph, node: Node) -> None:
    """A product of two tensors is a batch of matrix products, once their axes are sorted by role."""
    match = re.fullmatch(r"(\w+),(\w+)->(\w+)", node.attrs["equation"].replace(" ", ""))
    if not match or any(len(set(term)) < len(term) for term in match.groups()):
        return
    left, right, result = match.groups()
    first, second = node.inputs
    sizes = set(zip(left + right, graph.shape(first) + graph.shape(second), strict=True))
    size = dict(sizes)
    if len(size) < len(sizes) or not set(left) ^ set(right) <= set(result):
        return
    batch = [index for index in result if index in left and index in right]
    rows, columns = ([i for i in term if i not in other] for term, other in ((left, right), (right, left)))
    summed = [index for index in left if index not in result]

    def matrices(name: str, term: str, *groups: list[str]) -> str:
        order = [term.index(index) for group in groups for index in group]
        shape = ints(*(prod(size[index] for index in group) for group in groups))
        if name in graph.constants:
            return graph.add_constant(
                f"{name}/matrices", graph.constants[name].transpose(order).reshape(shape)
            )
        return graph.add(
            "Reshape",
            [graph.add("Transpose", [name], f"{name}/sorted", perm=order), shape],
            f"{name}/matrices",
        )

    factors = [
        matrices(first, left, batch, rows, summed),
        matrices(second, right, batch, summed, columns),
    ]
    product, indices = graph.add("MatMul", factors, f"{node.output}/product"), [*batch, *rows, *columns]
    split = graph.add("Reshape", [product, ints(*map(size.__getitem__, indices))], f"{node.output}/split")
    graph.define(node.output, "Transpose", [split], perm=[indices.index(index) for index in result])


COMPOSITE = {"Einsum": _einsum}
RULES = {
    "AveragePool": _window,
    "Conv": _window,
    "ConvTranspose": _window,
    "Gemm": _gemm,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "MatMul": _matmul,
    "MaxPool": _window,
}
