"""Which ONNX operators convert. `python -m qsurgeon.tflite.coverage` prints the manual's table of them."""

from itertools import groupby

from qsurgeon.graph.spelling import RESPELLED
from qsurgeon.tflite.lower import RULES


def claimed() -> set[str]:
    return {*RULES, *RESPELLED}


def table() -> str:
    lowered = [
        (op, "body" if rule.integer else "tail", " ".join((rule.lower.__doc__ or "").split()))
        for op, rule in RULES.items()
    ]
    rows = []
    for (place, form), group in groupby(
        [*lowered, *((op, "body", form) for op, form in RESPELLED.items())], lambda row: row[1:]
    ):
        rows.append(f"| {', '.join(sorted(row[0] for row in group))} | {place} | {form} |")
    return "\n".join(["| ONNX | Runs in | Becomes |", "|---|---|---|", *sorted(rows)])


if __name__ == "__main__":
    print(table())
