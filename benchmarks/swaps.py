"""How the int8 score after an activation swap grows with the time spent in `distill`.

    python benchmarks/swaps.py CORPUS [--case yolox_nano] [--hardswish 0 1 5] [--relu 0 5 20]

Each row is a whole `qsurgeon apply` of the built-in recipe with that many minutes of training, or with
none, timed as a process and scored by the corpus's own score.py.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from corpus import Case, arguments, header, row

from qsurgeon.passes.base import Pass
from qsurgeon.passes.distill import Distill
from qsurgeon.recipe import load_recipe


def trained_for(recipe: str, minutes: float) -> list[Pass]:
    passes = [each for each in load_recipe(recipe).passes if minutes or not isinstance(each, Distill)]
    return [replace(each, minutes=minutes) if isinstance(each, Distill) else each for each in passes]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--case", default="yolox_nano")
    parser.add_argument("--hardswish", type=float, nargs="*", default=[0, 1, 5], metavar="MINUTES")
    parser.add_argument("--relu", type=float, nargs="*", default=[0, 5, 20], metavar="MINUTES")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        case, recipe = Case(given.corpus, given.case, Path(scratch)), Path(scratch, "recipe.yaml")
        calib, reference = case.calibration(), case.float_score()
        header("Recipe", "Minutes of distill", "Whole command", "Int8 score", "Of float")
        for name in ("hardswish", "relu"):
            for minutes in getattr(given, name):
                recipe.write_text(load_recipe(trained_for(name, minutes)).to_yaml())
                seconds, found = case.apply(recipe, calib).seconds, case.score()
                row(name, f"{minutes:g}", f"{seconds:.0f} s", f"{found:.2f}", f"{found / reference:.1%}")


if __name__ == "__main__":
    main()
