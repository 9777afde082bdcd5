"""How long qsurgeon takes and how much memory it needs.

    python benchmarks/speed.py CORPUS [--cases ...] [--parts stock variants scoring memory]

Commands are timed as whole processes, so install with bytecode compiled.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from corpus import Case, arguments, header, row

from qsurgeon.commands.job import open_job
from qsurgeon.parallel import WORKERS, imap
from qsurgeon.passes import find
from qsurgeon.recipe import load_recipe
from qsurgeon.tflite.convert import lower_tail
from qsurgeon.tflite.run import deployed

VARIANTS = (
    "detach_decode", "split_concat", "normalize_boxes", "decompose_pools", "fold_focus", "fold_shuffles",
    "densify_depthwise",
)  # fmt: skip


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
    passes = [find(name)() for name in VARIANTS]
    seconds = [timed(lambda p=p: pipeline.convert(pipeline.outcome([p]))) for p in passes]
    # A pass that matches nothing makes no variant.
    cells = [
        f"{t:.2f} s" if pipeline.outcome([p]).rewrite else "" for p, t in zip(passes, seconds, strict=True)
    ]
    repaired = pipeline.outcome(load_recipe("default").passes)
    return [*cells, f"{timed(lambda: pipeline.convert(repaired)):.2f} s"]


def bare(*files: bytes) -> None:
    """128 inferences of each file, on as many threads as scoring has."""

    def work(_: int) -> None:
        interpreters = [Interpreter(model_content=content, num_threads=1) for content in files]
        for interpreter in interpreters:
            interpreter.allocate_tensors()
        for interpreter in interpreters * (128 // WORKERS):
            interpreter.invoke()

    list(imap(work, range(WORKERS)))


def scoring(case: Case, rounds: int = 9) -> list[str]:
    """Scoring one variant against bare inference, in turns: the median ratio."""
    calib = case.calibration()
    job = open_job(case.path, calib=calib, eval=calib, input_shape=case.shape)
    step = job.pipeline.rewrite([find("detach_decode")()])[-1]
    content, tail, judge = job.pipeline.convert(step), lower_tail(step.model), job.judge
    assert judge and judge.float_score  # the float outputs are computed once for all variants
    works = (
        lambda: judge.score(deployed(content, step.model)),
        lambda: bare(content, *filter(None, [tail])),
        lambda: bare(content),
    )
    times = np.array([[timed(work) for work in works] for _ in range(rounds)])
    return [f"{ratio:.2f}x" for ratio in np.median(times[:, :1] / times[:, 1:], axis=0)]


def memory(case: Case) -> list[str]:
    runs = [case.apply("default", case.calibration(count)) for count in (128, 1280)]
    return [f"{run.megabytes:.0f} MB, {run.seconds:.0f} s" for run in runs]


PARTS = {
    stock: ("Stock route", "`none`", "`default`"),
    variants: (*(f"`{name}`" for name in VARIANTS), "Conversion after `default`"),
    scoring: ("Scoring / `model.tflite` and `tail.tflite`", "Scoring / `model.tflite` alone"),
    memory: ("128 samples", "1,280 samples"),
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
