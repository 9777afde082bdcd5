"""Every command as a whole process, the library call inside it, and its peak memory.

    python benchmarks/commands.py CORPUS [--cases demo ...] [--samples 128 1280]

The samples are given as --calib alone, so the commands that score hold a quarter of them back.
"""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from corpus import Case, arguments, header, python, row

from qsurgeon.demo_data import DETECTOR
from qsurgeon.demo_data.shapes import draw
from qsurgeon.graph.decode import head_tensors
from qsurgeon.graph.intake import intake


def command(*words: object) -> str:
    run = python(Path(__file__).with_name("call.py"), *words)
    (inside,) = re.findall(r"library call: (\S+)", run.said)
    return f"{run.seconds:.1f} s ({float(inside):.1f}), {run.megabytes:.0f} MB"


def inputs(corpus: Path, name: str, count: int, scratch: Path) -> tuple[Path, list[int], Path]:
    """The model, its input's shape, and a file of samples."""
    if name != "demo":
        case = Case(corpus, name, scratch)
        return case.path, case.shape, case.calibration(count)
    samples = np.stack([draw(seed).image.transpose(2, 0, 1) for seed in range(count)]) / np.float32(255)
    np.save(scratch / "calib.npy", samples)
    return DETECTOR, [1, *samples.shape[1:]], scratch / "calib.npy"


def lines(model: Path, shape: list[int], calib: Path, out: Path) -> Iterator[tuple[str, list[object]]]:
    sized = ["--input-shape", ",".join(map(str, shape))]
    data = [*sized, "--calib", calib]
    yield "init", ["init", model, *sized, "-o", out / "recipe.yaml"]
    end = head_tensors(intake(model, shape).model.body)[0]
    yield "cut", ["cut", model, *sized, "--at", end, "-o", out / "cut.onnx"]
    yield "apply none --no-score", ["apply", "none", model, *data, "--no-score", "-o", out / "plain"]
    yield "apply default", ["apply", "default", model, *data, "-o", out / "applied"]
    yield "verify", ["verify", model, out / "applied", *data, "-o", out / "verified"]
    yield "diagnose", ["diagnose", model, *data, "-o", out / "diagnosis"]
    yield "compare none detached", ["compare", "none", "detached", model, *data, "-o", out / "compared"]
    yield "search --budget 0", ["search", model, *data, "--budget", "0", "-o", out / "searched"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cases", nargs="+", default=["demo", "yolox_nano", "resnet50"])
    parser.add_argument("--samples", nargs="+", type=int, default=[128, 1280])
    given = parser.parse_args()
    header("`--help`", "`passes`", "`demo`")
    with tempfile.TemporaryDirectory() as scratch:
        bare = (f"{python('-m', 'qsurgeon', word).seconds:.2f} s" for word in ("--help", "passes"))
        row(*bare, command("demo", "-o", scratch))
    for count in given.samples:
        table: dict[str, list[str]] = {}
        for name in given.cases:
            with tempfile.TemporaryDirectory() as scratch:
                for label, words in lines(*inputs(given.corpus, name, count, Path(scratch)), Path(scratch)):
                    table.setdefault(label, []).append(command(*words))
        header(f"{count:,} samples", *given.cases)
        for label, cells in table.items():
            row(f"`{label}`", *cells)


if __name__ == "__main__":
    main()
