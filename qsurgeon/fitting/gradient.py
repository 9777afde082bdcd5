"""Back-propagation to activations, written as an ONNX graph so that ONNX Runtime can run it.

The gradients only weigh errors against each other, so those of Resize, Pad and AveragePool are
approximate at the borders.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from qsurgeon.graph.elements import rearrange, slices
from qsurgeon.graph.ir import Graph, Node, Operand, ints, scalar
from qsurgeon.graph.ops import LEARNED, MOVES, UNARY

Terms = Iterator[tuple[str, str]]
"""Pairs of an input and what one node adds to its gradient."""


def backward(forward: Graph, heads: Iterable[str]) -> tuple[Graph, dict[str, str]]:
    """A graph from activations and the heads' seeds to gradients, and each tensor's gradient by name.

    The seed of a head is the input `seed_name(head)`. A tensor that no known operator links to a
    head has no gradient.
    """
    graph = Graph(forward.opset)
    graph.types, graph.constants = dict(forward.types), dict(forward.constants)
    terms = {head: [graph.add_input(seed_name(head), forward.types[head])] for head in heads}
    build = _Builder(graph)
    gradients: dict[str, str] = {}

    def total(name: str) -> str | None:
        if name in terms:
            gradients[name] = terms[name][0] if len(terms[name]) == 1 else build.op("Sum", *terms[name])
        return gradients.get(name)

    for node in reversed(forward.ancestors(terms)):
        incoming = [total(name) for name in node.outputs]
        if any(incoming) and forward.types[node.inputs[0]].dtype == np.float32:
            given = [g or build.zeros(name) for g, name in zip(incoming, node.outputs, strict=True)]
            for name, term in build.terms(node, given):
                terms.setdefault(name, []).append(term)
    for name in forward.inputs:
        total(name)
    graph.inputs += forward.activations()
    return graph, gradients


def seed_name(head: str) -> str:
    return f"{head}:seed"


class _Builder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def op(self, op: str, *inputs: Operand, **attrs: object) -> str:
        return self.graph.add(op, inputs, f":{len(self.graph.types)}", **attrs)

    def zeros(self, like: str) -> str:
        return self.op("Mul", like, scalar(0))

    def terms(self, node: Node, given: list[str]) -> Terms:
        graph, x, g = self.graph, node.inputs[0], given[0]
        if node.op == "Split":
            yield x, self.op("Concat", *given, axis=node.attrs["axis"])
        elif node.op == "Concat":
            axis, start = node.attrs["axis"], 0
            for name in node.inputs:
                end = start + graph.shape(name)[axis]
                yield name, self.op("Slice", g, ints(start), ints(end), ints(axis))
                start = end
        elif node.op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "MatMul"):
            for side, name in enumerate(node.inputs):
                if name not in graph.constants and (term := self._binary(node, side, g)):
                    yield name, self._unbroadcast(term, name)
        elif graph.variables(node) == [x] and (term := self._single(node, x, g)):
            yield x, term

    def _binary(self, node: Node, side: int, g: str) -> str | None:
        own, other = node.inputs[side], node.inputs[side - 1]
        match node.op, side:
            case ("Add", _) | ("Sub", 0):
                return g
            case "Sub", _:
                return self.op("Neg", g)
            case ("Mul", _) | ("Div", 0):
                return self.op(node.op, g, other)
            case "Div", _:
                return self.op("Neg", self.op("Div", self.op("Mul", g, node.output), own))
            case "MatMul", _:
                rank = len(self.graph.shape(other))
                if min(rank, len(self.graph.shape(own))) < 2:
                    return None
                turned = self.op("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2])
                return self.op("MatMul", turned, g) if side else self.op("MatMul", g, turned)
        return self._where_equal(own, node.output, g)

    def _unbroadcast(self, g: str, name: str) -> str:
        wide, shape = self.graph.shape(g), self.graph.shape(name)
        padded = (1,) * (len(wide) - len(shape)) + shape
        if axes := [axis for axis, size in enumerate(wide) if size != padded[axis]]:
            g = self.op("ReduceSum", g, ints(*axes))
        return self._shaped(g, shape)

    def _shaped(self, g: str, shape: tuple[int, ...]) -> str:
        return g if self.graph.shape(g) == shape else self.op("Reshape", g, ints(*shape))

    def _where_equal(self, a: str, b: str, g: str) -> str:
        return self.op("Mul", g, self.op("Cast", self.op("Equal", a, b), to=1))

    def _single(self, node: Node, x: str, g: str) -> str | None:
        y, shape = node.output, self.graph.shape(x)
        if node.op in LEARNED:
            return self._layer(node, g)
        if node.op in MOVES:
            return self._move(node, g)
        if node.op in (*UNARY, "PRelu"):
            return self._where_equal(x, y, g) if node.op == "Clip" else self.op("Mul", g, self._slope(node))
        match node.op:
            case "Softmax":
                weighted = self.op("Mul", g, y)
                total = self.op("ReduceSum", weighted, ints(node.attrs["axis"]))
                return self.op("Sub", weighted, self.op("Mul", y, total))
            case "ReduceMean" | "ReduceSum" | "ReduceMax" | "ReduceMin":
                axes = self.graph.constants[node.inputs[1]]
                kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
                g = self._shaped(g, kept)
                if node.op in ("ReduceMax", "ReduceMin"):
                    return self._where_equal(x, self._shaped(y, kept), g)
                share = np.prod(kept) / np.prod(shape) if node.op == "ReduceMean" else 1
                return self.op("Expand", self.op("Mul", g, scalar(share)), ints(*shape))
            case "MaxPool":
                names = (self.graph.fresh(f"{y}:value"), self.graph.fresh(f"{y}:index"))
                self.graph.put(Node("MaxPool", (x,), names, node.attrs))
                return self._scatter(x, self.op("Reshape", names[1], ints(-1)), g)
            case "Resize" | "AveragePool" | "Pad":
                return self._resample(g, shape)
        return None

    def _slope(self, node: Node) -> str:
        x, y = node.inputs[0], node.output
        match node.op:
            case "Relu":
                return self.op("Sign", y)
            case "Sigmoid":
                return self.op("Sub", y, self.op("Mul", y, y))
            case "Reciprocal":
                return self.op("Neg", self.op("Mul", y, y))
            case "Sqrt":
                return self.op("Div", scalar(0.5), self.op("Add", y, scalar(1e-6)))
            case "Log":
                return self.op("Reciprocal", x)
        step = 2.0**-10
        moved = self.op(node.op, self.op("Add", x, scalar(step)), *node.inputs[1:], **node.attrs)
        return self.op("Mul", self.op("Sub", moved, y), scalar(1 / step))

    def _layer(self, node: Node, g: str) -> str:
        weight, attrs = self.graph.constants[node.inputs[1]], dict(node.attrs)
        if node.op == "Gemm":
            return self.op("MatMul", g, node.inputs[1])
        before, after = (np.array(self.graph.shape(name)[2:]) for name in (node.inputs[0], node.output))
        reach = (np.array(attrs["kernel_shape"]) - 1) * attrs["dilations"]
        pads = np.reshape(attrs["pads"], (2, -1))
        if attrs.pop("output_padding", None) is not None:
            return self._resample(
                self.op("Conv", g, node.inputs[1], **attrs), self.graph.shape(node.inputs[0])
            )
        if max(attrs["strides"]) > 1 or (pads > reach).any():
            spare = before - ((after - 1) * attrs["strides"] + reach + 1 - pads.sum(0))
            return self.op("ConvTranspose", g, node.inputs[1], output_padding=spare.tolist(), **attrs)
        # The same as a ConvTranspose, and several times faster.
        grouped = weight.reshape(attrs["group"], -1, *weight.shape[1:]).swapaxes(1, 2)[..., ::-1, ::-1]
        attrs["pads"] = (reach - pads).ravel().tolist()
        return self.op("Conv", g, grouped.reshape(-1, *grouped.shape[2:]), **attrs)

    def _move(self, node: Node, g: str) -> str | None:
        graph, x = self.graph, node.inputs[0]
        shape = graph.shape(x)
        if node.op in ("Reshape", "Identity"):
            return self._shaped(g, shape)
        if node.op == "Transpose":
            return self.op("Transpose", g, perm=np.argsort(node.attrs["perm"]).tolist())
        if node.op == "Slice":
            cuts = np.array(
                [part.indices(size) for part, size in zip(slices(graph, node), shape, strict=True)]
            )
            if (cuts[:, 2] == 1).all():
                return self.op("Pad", g, ints(*cuts[:, 0], *(shape - cuts[:, 1])))
        sources = rearrange(graph, node, {x: np.arange(np.prod(shape), dtype=np.int32).reshape(shape)})
        return self._scatter(x, sources[0].ravel(), g) if sources else None

    def _scatter(self, x: str, indices: Operand, g: str) -> str:
        flat = (self.op("Reshape", name, ints(-1)) for name in (self.zeros(x), g))
        total = self.op("ScatterElements", next(flat), indices, next(flat), reduction="add")
        return self._shaped(total, self.graph.shape(x))

    def _resample(self, g: str, shape: tuple[int, ...]) -> str:
        """Carry a gradient to another resolution, keeping its sum."""
        ratios = np.array(self.graph.shape(g)) / shape
        if (ratios == 1).all():
            return g
        if len(shape) == 4 and (ratios[:2] == 1).all() and (ratios % 1 == 0).all():
            window = ratios[2:].astype(int).tolist()
            g = self.op("AveragePool", g, kernel_shape=window, strides=window)
        else:
            g = self.op("Resize", g, "", "", ints(*shape), mode="nearest")
        return self.op("Mul", g, scalar(ratios.prod()))
