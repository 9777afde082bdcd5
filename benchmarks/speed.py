"""How long qsurgeon takes and how much memory it needs.

    python benchmarks/speed.py CORPUS [--cases ...] [--parts stock variants scoring memory commands]

Commands are timed as whole processes, so install with bytecode compiled.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ai_edge_litert.interpreter import Interpreter
from corpus import Case, arguments, header, python, row

from qsurgeon.commands.job import open_job
from qsurgeon.parallel import WORKERS, imap
from qsurgeon.passes import find
from qsurgeon.tflite.run import deployed

VARIANTS = ("detach_decode", "decompose_pools", "fold_focus", "split_concat", "normalize_boxes")


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def stock(case: Case) -> list[str]:
    calib = case.calibration()
    theirs = case.stock(calib)[0].seconds
    runs = [case.apply(recipe, calib) for recipe in ("none", "default")]
    return [
        f"{theirs:.1f} s",
        *(f"{r.seconds:.1f} s, {theirs / r.seconds:.1f}x, {r.megabytes:.0f} MB" for r in runs),
    ]


def variants(case: Case) -> list[str]:
    """Each pass and its conversion, once the baseline has been converted."""
    pipeline = open_job(case.path, score=False, calib=case.calibration(), input_shape=case.shape).pipeline
    pipeline.convert(pipeline.baseline)
    return [
        f"{timed(lambda n=n: pipeline.convert(pipeline.rewrite([find(n)()])[-1])):.2f} s" for n in VARIANTS
    ]


def scoring(case: Case) -> list[str]:
    """Scoring one variant against as many bare inferences on as many threads."""
    calib = case.calibration()
    job = open_job(case.path, calib=calib, eval=calib, input_shape=case.shape)
    step = job.pipeline.rewrite([find("detach_decode")()])[-1]
    content, judge = job.pipeline.convert(step), job.judge
    assert judge and judge.float_score  # the float outputs are computed once for all variants

    def bare(_: int) -> None:
        interpreter = Interpreter(model_content=content, num_threads=1)
        interpreter.allocate_tensors()
        for _ in range(128 // WORKERS):
            interpreter.invoke()

    ours, theirs = (
        timed(lambda: judge.score(deployed(content, step.model))),
        timed(lambda: list(imap(bare, range(WORKERS)))),
    )
    return [judge.metric, f"{ours / theirs:.2f}x"]


def memory(case: Case) -> list[str]:
    runs = [case.apply("default", case.calibration(count)) for count in (128, 1280)]
    return [f"{run.megabytes:.0f} MB, {run.seconds:.0f} s" for run in runs]


def commands(case: Case) -> list[str]:
    shape = ["--input-shape", ",".join(map(str, case.shape))]
    calib, out = case.calibration(), case.scratch
    case.apply("none", calib)
    lines = [
        ["--help"],
        ["init", case.path, *shape, "-o", out / "recipe.yaml"],
        ["diagnose", case.path, *shape, "--calib", calib, "-o", out / "diagnosis"],
        ["verify", case.path, case.output, *shape, "--calib", calib, "-o", out / "verified"],
    ]
    return [f"{python('-m', 'qsurgeon', *line).seconds:.2f} s" for line in lines]


PARTS = {
    stock: ("Stock route", "`none`", "`default`"),
    variants: VARIANTS,
    scoring: ("Metric", "Scoring / bare inference"),
    memory: ("128 samples", "1,280 samples"),
    commands: ("`--help`", "`init`", "`diagnose`", "`verify`"),
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cases", nargs="+", default=["yolox_nano", "yolov5n"])
    names = [part.__name__ for part in PARTS]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    given = parser.parse_args()
    for part, columns in PARTS.items():
        if part.__name__ in given.parts:
            header("Case", *columns)
            for name in given.cases:
                with tempfile.TemporaryDirectory() as scratch:
                    row(name, *part(Case(given.corpus, name, Path(scratch))))


if __name__ == "__main__":
    main()
