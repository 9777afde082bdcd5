"""The version of each operator, by which an older runtime knows that it cannot run a file.

The numbers are those of TensorFlow's `op_version.cc`, for the types and options that lowering uses.
"""

from qsurgeon.tflite.program import WEIGHTED, Operator

# fmt: off
BY_TYPE: dict[str, dict[str, int]] = {
    "int8": {
        **dict.fromkeys((
            "ABS", "ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "DEPTH_TO_SPACE", "DEQUANTIZE",
            "EXP", "GATHER", "GELU", "LOG", "LOGISTIC", "MAXIMUM", "MAX_POOL_2D", "MEAN", "MINIMUM",
            "MIRROR_PAD", "MUL", "PAD", "PADV2", "REDUCE_MAX", "REDUCE_MIN", "RELU", "RELU6",
            "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "RSQRT", "SLICE", "SOFTMAX", "SPACE_TO_DEPTH",
            "SQRT", "STRIDED_SLICE", "SUB", "SUM", "TANH", "TRANSPOSE",
        ), 2),
        "CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "TILE": 3, "FULLY_CONNECTED": 4,
    },
    "int16": {
        **dict.fromkeys(("EXP", "LEAKY_RELU", "LOG", "SQRT"), 2),
        **dict.fromkeys((
            "ABS", "ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "DEQUANTIZE", "LOGISTIC",
            "MAX_POOL_2D", "MEAN", "MIRROR_PAD", "PAD", "PADV2", "REDUCE_MAX", "REDUCE_MIN", "RELU", "RELU6",
            "RSQRT", "SOFTMAX", "TANH",
        ), 3),
        **dict.fromkeys((
            "CONV_2D", "GATHER", "MAXIMUM", "MINIMUM", "MUL", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR",
            "SLICE",
        ), 4),
        "DEPTHWISE_CONV_2D": 5, "SUB": 5, "TRANSPOSE": 5, "FULLY_CONNECTED": 7,
    },
    "int64": {"ADD": 4, "SUB": 4, "MUL": 5},
    "bool": {"GATHER": 3, "STRIDED_SLICE": 3, "TRANSPOSE": 3, "GATHER_ND": 5, "PAD": 5, "PADV2": 5},
    "float16": {"DEQUANTIZE": 3},
}
ABOVE_RANK_4 = {
    "DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3, "PAD": 4, "PADV2": 4, "STRIDED_SLICE": 4, "TRANSPOSE": 4,
    "SLICE": 5,
}
# fmt: on
DYNAMIC = {"CONV_2D": 5, "FULLY_CONNECTED": 12}
"""With float activations and int8 weights that have a scale for each channel."""


def version(op: Operator) -> int:
    tensor, options = op.activation, op.options
    rank = max(len(t.shape) for t in op.inputs)
    needs = [
        BY_TYPE.get(tensor.dtype.name, {}).get(op.code, 1),
        ABOVE_RANK_4.get(op.code, 1) if rank > 4 else 1,
    ]
    if op.code in WEIGHTED and op.inputs[1].quantization and not tensor.quantization:
        needs.append(DYNAMIC[op.code])
    match op.code:
        case "CONV_2D" if tensor.shape[3] != op.inputs[1].shape[3]:
            needs.append(6)
        case "DEPTHWISE_CONV_2D" if options["dilationHFactor"] * options["dilationWFactor"] > 1:
            needs.append(2)
        case "TRANSPOSE_CONV":
            needs.append(4 if options.get("fusedActivationFunction") else 3)
        case "MUL" if tensor.quantization and tensor.scale * op.inputs[1].scale >= op.output.scale:
            needs.append(3)
        case "RESIZE_BILINEAR" if options["halfPixelCenters"]:
            needs.append(3)
        case "RESIZE_NEAREST_NEIGHBOR" if options["halfPixelCenters"] or options["alignCorners"]:
            needs.append(3)
        case "TRANSPOSE" if rank > 5:
            needs.append(6)
        case "GATHER" if options.get("batchDims"):
            needs.append(5)
        case "QUANTIZE" if op.output.dtype.name == "int16":
            needs.append(2)
        case "DEQUANTIZE" if tensor.quantization and len(tensor.quantization.scales) > 1:
            needs.append(5)
    return max(needs)
