"""The devices and runtimes that a file can be made for. docs/targets.md says where each table is from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

from qsurgeon.errors import Refused, suggestion
from qsurgeon.tflite.program import SAME, Operator

Limits = Callable[[Operator], Iterator[str]]
"""Yields each limit that an operator exceeds."""


@dataclass(frozen=True)
class Target:
    name: str
    operators: frozenset[str] | None = None
    """What it runs; None for everything."""
    limits: Limits = lambda op: iter(())
    types: tuple[str, ...] = ("int8", "uint8", "int16", "float32")
    """The types of activations that it runs."""
    passes: tuple[str, ...] = ()
    """The exact passes it needs."""
    avoids: tuple[str, ...] = ()
    """Integer operators that it runs, but that are better spelled another way."""
    xnnpack: bool = False
    """Whether LiteRT's XNNPACK will run the file, which has grouped convolutions and likes long rows."""
    concat_inputs: int = 1024

    def has(self, code: str) -> bool:
        return self.operators is None or code in self.operators

    def likes(self, code: str) -> bool:
        return self.has(code) and code not in self.avoids

    def objection(self, op: Operator) -> str | None:
        """Why the operator would not run on the target, by its table."""
        if not self.has(op.code):
            return f"{self.name} has no {op.code}"
        for tensor in (op.activation, op.output):
            if tensor.dtype.name not in self.types and tensor.dtype.kind != "b" and tensor.data is None:
                return f"{self.name} does not compute in {tensor.dtype.name}"
        return next(self.limits(op), None)


def _strides(op: Operator) -> tuple[int, int]:
    return op.options.get("strideH", 1), op.options.get("strideW", 1)


def _dilations(op: Operator) -> tuple[int, int]:
    return op.options.get("dilationHFactor", 1), op.options.get("dilationWFactor", 1)


def _kernel(op: Operator) -> tuple[int, ...]:
    pool = op.code.endswith("POOL_2D")
    return (op.options["filterHeight"], op.options["filterWidth"]) if pool else op.inputs[1].shape[1:3]


def _constant(op: Operator, index: int) -> list[Any]:
    data = op.inputs[index].data
    return [] if data is None else data.tolist()


def _ethos_u(op: Operator) -> Iterator[str]:
    shape, strides, same = op.activation.shape, _strides(op), op.options.get("padding") == SAME
    match op.code:
        case "DEPTHWISE_CONV_2D" if max(strides) > 3:
            yield "the stride must be at most 3"
        case "CONV_2D" | "MAX_POOL_2D" | "AVERAGE_POOL_2D" if max(strides) > 3 and (
            same or max(_dilations(op)) > 1
        ):
            yield "a stride above 3 needs VALID padding and no dilation"
        case "AVERAGE_POOL_2D" if same and max(_kernel(op)) > 8:
            yield "a padded kernel must be at most 8x8"
        case "MAX_POOL_2D" | "AVERAGE_POOL_2D" if _kernel(op)[0] > 256 or prod(_kernel(op)) > 256 * 256:
            yield "the kernel must be at most 256 high and have at most 65536 cells"
        case "TRANSPOSE_CONV" if strides not in ((1, 1), (2, 2)):
            yield "the stride must be 1x1 or 2x2"
        case "MEAN" if max(shape[axis] for axis in _constant(op, 1)) >= 4096:
            yield "a reduced axis must be shorter than 4096"
        case "MEAN" if len(shape) == 4 and (shape[0] > 1 or (3 in _constant(op, 1) and min(shape[1:]) > 1)):
            yield "the batch must be 1, and channels are reduced only if an axis has size 1"
        case "SOFTMAX" if prod(shape[-3:-1]) >= 65536:
            yield "height times width must be under 65536"
        case "STRIDED_SLICE" if min(steps := _constant(op, 3)) < 0 or steps[-1] > 1:
            yield "steps must be positive, and 1 across channels"
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if shape[1:3] != (1, 1):
            corner = op.options["alignCorners"]
            factors = {(op.output.shape[a] - corner) / max(shape[a] - corner, 1) for a in (1, 2)}
            centred = op.code == "RESIZE_BILINEAR" and op.options["halfPixelCenters"]
            if len(factors) > 1 or factors.pop() not in ((2,) if centred else (2, 4, 8)):
                yield f"both axes must grow {'2' if centred else '2, 4 or 8'} times"


def _edge_tpu(op: Operator) -> Iterator[str]:
    shape = op.activation.shape
    if prod(shape[:-3]) > 1 or prod(op.output.shape[:-3]) > 1:
        yield "only the last three axes may be longer than 1"
    match op.code:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" if len(set(_dilations(op))) > 1:
            yield "dilation must be the same along both axes"
        case "CONCATENATION" if any(tensor.data is not None for tensor in op.inputs):
            yield "it joins no constants"
        case "STRIDED_SLICE" if set(_constant(op, 3)) != {1}:
            yield "all steps must be 1"
        case "MEAN" if len(shape) - 1 in _constant(op, 1) and shape[-1] % 4:
            yield "channels are reduced only in multiples of 4"
        case "PRELU" if prod(op.inputs[1].shape[:-1]) > 1:
            yield "slopes may vary only by channel"
        case "SOFTMAX" if prod(shape[:-1]) > 1 or shape[-1] > 16000:
            yield "it takes one vector of at most 16000 values"


def _tidl(op: Operator) -> Iterator[str]:
    shape, (stride, across) = op.activation.shape, _strides(op)
    match op.code:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" if stride != across:
            yield "the stride must be the same along both axes"
        case "CONV_2D" if (stride == 2 and max(_kernel(op)) > 7) or (stride == 4 and _kernel(op) != (11, 11)):
            yield "stride 2 takes kernels up to 7x7, and stride 4 only 11x11"
        case "DEPTHWISE_CONV_2D" if (_kernel(op), stride) != ((1, 3), 1) and (
            _kernel(op) not in ((3, 3), (5, 5), (7, 7)) or stride > 2
        ):
            yield "the kernel must be 3x3, 5x5 or 7x7 with stride 1 or 2, or 1x3"
        case "MAX_POOL_2D" | "AVERAGE_POOL_2D" if (*_kernel(op), stride) not in (
            (3, 3, 1),
            (3, 3, 2),
            (2, 2, 2),
        ):
            yield "pools are validated only as 3x3 with stride 1 or 2, and 2x2 with stride 2"
        case "MEAN" if _constant(op, 1) != [1, 2] or prod(shape[1:3]) > 1024:
            yield "it averages only whole planes of at most 1024 cells"
        case "TRANSPOSE_CONV" if _kernel(op) not in ((2, 2), (3, 3), (4, 4)) or (stride, across) != (2, 2):
            yield "the kernel must be 2x2, 3x3 or 4x4, with stride 2"
        case "STRIDED_SLICE" if len(shape) != 4 or set(_constant(op, 3)) != {1}:
            yield "it takes four axes and steps of 1"
        case "PAD" if len(shape) != 4 or any(_constant(op, 1)[0] + _constant(op, 1)[3]):
            yield "only height and width can be padded"


def _micro(op: Operator) -> Iterator[str]:
    if op.code in ("EXP", "LOG", "SQRT") and op.output.quantization:
        yield "its kernel takes only float32"
    if op.code in ("CONV_2D", "FULLY_CONNECTED") and op.inputs[1].quantization and not op.output.quantization:
        yield "it has no kernels for float activations with int8 weights"


def _table(names: str) -> frozenset[str]:
    """The operators that every target has, and these."""
    common = """ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LOGISTIC
        MAX_POOL_2D MEAN MUL PAD PRELU QUANTIZE RELU RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SOFTMAX
        STRIDED_SLICE SUB TANH TRANSPOSE TRANSPOSE_CONV"""
    return frozenset(f"{common} {names}".split())


TARGETS = {
    target.name: target
    for target in (
        Target(
            "litert",
            types=("int8", "uint8", "int16", "int32", "int64", "float32"),
            avoids=("AVERAGE_POOL_2D", "HARD_SWISH", "PRELU", "RELU", "RELU6", "RELU_N1_TO_1"),
            xnnpack=True,
        ),
        Target(
            "edgetpu",
            _table("""BATCH_MATMUL MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN RELU6 RELU_N1_TO_1 RSQRT SLICE
                SPACE_TO_DEPTH SUM"""),
            _edge_tpu,
            types=("int8", "uint8"),
            passes=("fold_focus", "fold_shuffles"),
            avoids=("FULLY_CONNECTED",),  # its compiler predates per-channel scales there
        ),
        Target(
            "ethos-u",
            _table("""ABS BATCH_MATMUL ELU EXP GELU HARD_SWISH LEAKY_RELU LOG MAXIMUM MINIMUM MIRROR_PAD PADV2
                REDUCE_MAX REDUCE_MIN RELU6 RELU_N1_TO_1 RSQRT SLICE SUM TILE"""),
            _ethos_u,
            types=("int8", "uint8", "int16"),
            passes=("fold_focus", "fold_shuffles"),
        ),
        Target(
            "tflite-micro",
            _table("""ABS ARG_MAX ARG_MIN BATCH_MATMUL CAST CEIL COS DEPTH_TO_SPACE DEQUANTIZE DIV ELU EQUAL
                EXP FLOOR FLOOR_MOD GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS
                LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOG_SOFTMAX MAXIMUM MINIMUM MIRROR_PAD
                NOT_EQUAL PADV2 REDUCE_MAX REDUCE_MIN RELU6 ROUND RSQRT SELECT_V2 SIN SLICE SPACE_TO_DEPTH
                SQRT SUM"""),
            _micro,
            types=("int8", "uint8", "int16", "int32", "int64", "float32"),
            concat_inputs=10,
        ),
        Target(
            "tidl",
            _table("ARG_MAX CAST DEPTH_TO_SPACE DEQUANTIZE DIV ELU LEAKY_RELU SPACE_TO_DEPTH"),
            _tidl,
            passes=("fold_focus", "decompose_pools"),
            avoids=("FULLY_CONNECTED",),  # as for the Edge TPU: its runtime is TensorFlow 2.12
        ),
    )
}  # fmt: skip


def find_target(name: str) -> Target:
    if name not in TARGETS:
        known = ", ".join(TARGETS)
        raise Refused(f"There is no target '{name}'.{suggestion(name, TARGETS)} Use one of: {known}.")
    return TARGETS[name]
