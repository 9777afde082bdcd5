"""The accuracy of recipes on a corpus, by the corpus's own scorer.

    python benchmarks/accuracy.py CORPUS [--recipes ...] [--cases ...] [--samples 8 32 128] [--latency]

With --latency, the last recipe's file is timed against the stock converter's, where that converts the model.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from corpus import Case, arguments, case_names, header, row


def latency_ratio(ours: Path, theirs: Path, rounds: int = 40) -> float:
    """On one thread in XNNPACK. The two take turns, so that both meet the same disturbances."""
    interpreters = [Interpreter(str(path), num_threads=1) for path in (ours, theirs)]
    times = np.zeros((rounds, 2))
    for interpreter in interpreters:
        interpreter.allocate_tensors()
    for turn, side in np.ndindex(times.shape):
        start = time.perf_counter()
        interpreters[side].invoke()
        times[turn, side] = time.perf_counter() - start
    return float(np.median(times[:, 0] / times[:, 1]))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--recipes", nargs="+", default=["none", "default"], help="files or built-in names")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--samples", nargs="+", type=int, default=[128])
    parser.add_argument("--target", default="litert")
    parser.add_argument("--latency", action="store_true")
    given = parser.parse_args()
    variants = [(recipe, count) for recipe in given.recipes for count in given.samples]
    names = [f"{Path(recipe).stem}, {count} samples" for recipe, count in variants]
    header("Case", "Metric", "Float", *names, "Of float", "Seconds", *["Latency / stock"] * given.latency)
    ratios = []
    for name in given.cases or case_names(given.corpus):
        with tempfile.TemporaryDirectory() as scratch:
            case = Case(given.corpus, name, Path(scratch))
            scores = [case.float_score()]
            for recipe, count in variants:
                run = case.apply(recipe, case.calibration(count), "--target", given.target)
                scores.append(case.score())
            cells = [
                *(f"{score:.2f}" for score in scores),
                f"{scores[-1] / scores[0]:.1%}",
                f"{run.seconds:.0f}",
            ]
            if given.latency:
                try:
                    # Latency does not depend on the samples, so two will do.
                    ratios.append(
                        latency_ratio(case.output / "model.tflite", case.stock(case.calibration(2))[1])
                    )
                    cells.append(f"{ratios[-1]:.2f}")
                except (ChildProcessError, RuntimeError, ValueError):
                    cells.append("no stock file")
            row(name, case.metric, *cells)
    if ratios:
        print(f"\nGeometric mean of the latency ratios: {np.exp(np.log(ratios).mean()):.2f}")


if __name__ == "__main__":
    main()
