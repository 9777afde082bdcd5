"""Run ONNX's own operator tests through intake and float lowering.

    python benchmarks/node_tests.py [-v]

Each case of an operator that qsurgeon claims must match or be refused. Exits with 1 if one does neither.
"""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from qsurgeon.errors import CheckFailed, Refused
from qsurgeon.graph.intake import intake
from qsurgeon.tflite.convert import convert
from qsurgeon.tflite.coverage import claimed
from qsurgeon.tflite.run import TfliteRunner

ALL_DATA = (
    "Add", "And", "Concat", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "MatMul",
    "Max", "Mean", "Min", "Mod", "Mul", "Or", "Sub", "Sum", "Where", "Xor",
)  # fmt: skip
"""In a real model their later inputs are computed too. Those of other operators are constants."""
VERDICTS = ("matched", "refused", "wrong")


def cases() -> Iterator[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        found = collect_testcases()
    ops = claimed()
    return (
        case for case in found if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in ops
    )


def judge(case: Any) -> tuple[str, str]:
    """The verdict on one case, and the message behind it."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    given, expected = (
        [numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in side]
        for side in case.data_sets[0]
    )
    kept = len(given) if graph.node[0].op_type in ALL_DATA else 1
    for value, data in zip(graph.input[kept:], given[kept:], strict=True):
        graph.initializer.append(numpy_helper.from_array(np.asarray(data), value.name))
    del graph.input[kept:]
    try:
        normal = intake(model).model
        feed = {name: np.asarray(data) for name, data in zip(normal.body.inputs, given, strict=False)}
        actual = TfliteRunner(convert(normal, format="float32"))(feed)
    except (Refused, CheckFailed) as error:
        return "wrong" if "LiteRT cannot run" in str(error) else "refused", " ".join(str(error).split())
    for value, want in zip(graph.output, expected, strict=True):
        got, want = actual[value.name], np.asarray(want)
        rtol = 1e-2 if want.dtype.itemsize == 2 and want.dtype.kind != "i" else case.rtol
        if got.shape != want.shape or not np.allclose(
            got, want.astype(np.float64), rtol, 1e-5, equal_nan=True
        ):
            return "wrong", f"'{value.name}' differs"
    return "matched", ""


def main() -> int:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case in cases():
        verdict, message = judge(case)
        counts[case.model.graph.node[0].op_type][verdict] += 1
        if verdict == "wrong" or (message and "-v" in sys.argv):
            print(f"{verdict}: {case.name}: {message}", file=sys.stderr)
    total = sum(counts.values(), Counter())
    print("| Operator | Matched | Refused | Wrong |\n|---|---|---|---|")
    for op, count in [*sorted(counts.items()), (f"All {len(counts)}", total)]:
        print(f"| {op} | {' | '.join(str(count[verdict]) for verdict in VERDICTS)} |")
    return int(total["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
