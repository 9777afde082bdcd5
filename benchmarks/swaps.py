"""How the int8 score after an activation swap grows with the time spent in `distill`.

    python benchmarks/swaps.py CORPUS [--case yolox_nano] [--hardswish 0 1 5] [--relu 0 5 20]

Each row is a whole `qsurgeon apply` of the built-in recipe with that many minutes of training, or with
none, timed as a process and scored by the corpus's own score.py.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import yaml

from qsurgeon.passes.base import Pass
from qsurgeon.passes.distill import Distill
from qsurgeon.recipe import load_recipe


def python(*arguments: str | Path) -> str:
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def trained_for(recipe: str, minutes: float) -> list[Pass]:
    passes = [each for each in load_recipe(recipe).passes if minutes or not isinstance(each, Distill)]
    return [replace(each, minutes=minutes) if isinstance(each, Distill) else each for each in passes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--case", default="yolox_nano")
    parser.add_argument("--hardswish", type=float, nargs="*", default=[0, 1, 5], metavar="MINUTES")
    parser.add_argument("--relu", type=float, nargs="*", default=[0, 5, 20], metavar="MINUTES")
    arguments = parser.parse_args()
    corpus, case = arguments.corpus, arguments.case
    height, width = yaml.safe_load((corpus / "cases.yaml").read_text())[case]["size"]

    def score(*more: str | Path) -> float:
        return float(python(corpus / "score.py", case, *more).split()[-1])

    with tempfile.TemporaryDirectory() as folder:
        calib, recipe, output = (Path(folder, name) for name in ("calib.npy", "recipe.yaml", "out"))
        python(corpus / "score.py", case, "--calib-npy", calib)
        reference = score()
        print(f"{case}: float {reference:.2f}\n")
        print(
            "| Recipe | Minutes of distill | Whole command | Int8 score | Of float |\n|---|---|---|---|---|"
        )
        for name in ("hardswish", "relu"):
            for minutes in getattr(arguments, name):
                recipe.write_text(load_recipe(trained_for(name, minutes)).to_yaml())
                start = time.perf_counter()
                python(
                    "-m", "qsurgeon", "apply", recipe, corpus / "models" / f"{case}.onnx", "--calib", calib,
                    "--input-shape", f"1,3,{height},{width}", "--no-score", "-o", output,
                )  # fmt: skip
                seconds, found = time.perf_counter() - start, score(output)
                row = f"| {name} | {minutes:g} | {seconds:.0f} s | {found:.2f} | {found / reference:.1%} |"
                print(row, flush=True)


if __name__ == "__main__":
    main()
