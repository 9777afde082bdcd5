"""What the benchmarks share: a corpus folder, its own scorer, and commands timed as whole processes."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import yaml

from qsurgeon.graph.intake import intake
from qsurgeon.graph.proto import to_proto


class Run(NamedTuple):
    seconds: float
    megabytes: float
    """Peak resident memory."""
    said: str


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder with cases.yaml, score.py, models/ and data/")
    return parser


def case_names(corpus: Path) -> list[str]:
    return list(yaml.safe_load((corpus / "cases.yaml").read_text()))


def python(*words: object) -> Run:
    command = [sys.executable, Path(__file__).with_name("meter.py"), *words]
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if run.returncode:
        raise ChildProcessError(run.stderr[-2000:])
    seconds, megabytes = map(float, run.stdout.split())
    return Run(seconds, megabytes, run.stderr)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


class Case:
    """One model of the corpus, with a scratch folder."""

    def __init__(self, corpus: Path, name: str, scratch: Path) -> None:
        sys.dont_write_bytecode = True  # the corpus is not ours to write in
        spec = importlib.util.spec_from_file_location("corpus_score", corpus / "score.py")
        assert spec and spec.loader
        self._scorer: Any = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._scorer)
        self._case = self._scorer.Case(name)
        self.name, self.scratch, self.output = name, scratch, scratch / name
        self.path, self.shape, self.metric = self._case.path, self._case.shape, self._case.spec["metric"]

    def calibration(self, count: int = 128) -> Path:
        """A .npy of `count` calibration samples. When they run out, they come again, shifted by a pixel."""
        path, images = self.scratch / "calib.npy", sorted((self._case.data / "calib").iterdir())
        with path.open("wb") as file:
            layout = {"descr": "<f4", "fortran_order": False, "shape": (count, *self.shape[1:])}
            np.lib.format.write_array_header_1_0(file, layout)
            for index in range(count):
                turn, place = divmod(index, len(images))
                file.write(np.roll(self._case.load(images[place])[0], turn, axis=2).tobytes())
        return path

    def apply(self, recipe: str | Path, calib: Path, *flags: str) -> Run:
        shape = ",".join(map(str, self.shape))
        given = ["--calib", calib, "--input-shape", shape, "--no-score", "-o", self.output]
        return python("-m", "qsurgeon", "apply", recipe, self.path, *given, *flags)

    def stock(self, calib: Path) -> tuple[Run, Path]:
        """The stock route's run and file. Fixing shapes and widening float16 beforehand is not timed."""
        prepared, output = self.scratch / "prepared.onnx", self.scratch / "stock.tflite"
        onnx.save(to_proto(intake(self.path, self.shape).original), prepared)
        return python(Path(__file__).with_name("stock.py"), prepared, calib, output), output

    def float_score(self) -> float:
        if self.metric.startswith("agreement"):
            return 100.0
        return self._scorer.score(self._case, self._scorer.onnx_runner(self.path))

    def score(self) -> float:
        """The score of what `apply` last wrote."""
        return self._scorer.score(self._case, self._scorer.tflite_runner(self._case, self.output))
