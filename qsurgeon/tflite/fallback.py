"""What a target cannot run, by ONNX node: from its own toolchain if that is installed, else by its table."""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Tensors, noise
from qsurgeon.tflite.convert import build
from qsurgeon.tflite.flatbuffer import read_program, write_program
from qsurgeon.tflite.program import Operator, Program
from qsurgeon.tflite.run import TfliteRunner
from qsurgeon.tflite.targets import Target, find_target

TOOL_SECONDS = 900
ETHOS_U = "ethos-u55-256"
"""The Ethos-U with the fewest operators, so that a file that fits it fits the others."""
MICRO = """
import sys, numpy
from tflite_micro.python.tflite_micro.runtime import Interpreter
interpreter = Interpreter.from_file("model.tflite", arena_size=int(sys.argv[1]))
for index, values in enumerate(numpy.load("inputs.npz").values()):
    interpreter.set_input(values, index)
interpreter.invoke()
numpy.savez("outputs.npz", *map(interpreter.get_output, range(int(sys.argv[2]))))
"""


class Fallback(NamedTuple):
    node: str
    operator: str
    reason: str


@dataclass(frozen=True)
class TargetCheck:
    target: str
    method: str
    """A sentence on how the file was checked."""
    fallbacks: list[Fallback]
    error: str | None = None
    """Why the target's own tool rejected the file. The fallbacks are then those of the table."""
    steps: float | None = None
    """How far TFLite Micro's outputs were from LiteRT's, at most, in integer steps."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "fallbacks": [fallback._asdict() for fallback in self.fallbacks]}


class _ToolFailed(Exception):
    pass


def check_target(
    model: Model, target: str, *, format: str = "int8", io: str = "int8", sample: Tensors | None = None
) -> TargetCheck:
    """Check the file that `convert` makes with these options. TFLite Micro runs on `sample`, or on noise."""
    device = find_target(target)
    if device.operators is None:
        return TargetCheck(target, "LiteRT runs every operator.", [])
    program = build(model, format=format, io=io, target=target)
    listed = [_fallback(op, reason) for op in program.operators if (reason := device.objection(op))]
    with TemporaryDirectory(prefix="qsurgeon-") as name:
        folder = Path(name)
        (folder / "model.tflite").write_bytes(content := write_program(program))
        try:
            if target == "ethos-u" and find_spec("ethosu"):
                return TargetCheck(target, f"Compiled by Vela for {ETHOS_U}.", _vela(folder, program, device))
            if target == "edgetpu" and (compiler := shutil.which("edgetpu_compiler")):
                return TargetCheck(
                    target, "Compiled by edgetpu_compiler.", _edge_tpu(compiler, folder, program, device)
                )
            if target == "tflite-micro" and find_spec("tflite_micro"):
                steps = _micro(folder, content, program, sample or noise(model.body))
                method = f"Run in TFLite Micro, within {steps:g} steps of LiteRT's reference kernels."
                return TargetCheck(target, method, [], steps=steps)
        except _ToolFailed as failure:
            return TargetCheck(target, f"Rejected by the target's own tool: {failure}", listed, str(failure))
    hint = {
        "ethos-u": " Install qsurgeon[ethos-u] to check with Vela.",
        "tflite-micro": " Install qsurgeon[micro] to check with its interpreter.",
        "edgetpu": " Put edgetpu_compiler on PATH to check with it.",
    }
    return TargetCheck(target, f"Checked by table only.{hint.get(target, '')}", listed)


def _fallback(op: Operator, reason: str) -> Fallback:
    return Fallback(str(op.node or f"boundary '{op.output.source}'"), op.code, reason)


def _run(command: Sequence[str], folder: Path) -> str:
    """In a process of its own, since these tools print freely and may abort."""
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=TOOL_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _ToolFailed(f"it did not finish within {TOOL_SECONDS} s.") from None
    if done.returncode:
        lines = (done.stderr or done.stdout).partition("Traceback")
        said = lines[0].strip().splitlines()[:3] or lines[2].strip().splitlines()[-1:]
        raise _ToolFailed(" ".join([f"it ended with status {done.returncode}.", *said]))
    return done.stdout


def _left_on_cpu(compiled: Path, program: Program) -> list[Operator]:
    """A compiler replaces what it maps with custom operators, and keeps the names of the other tensors."""
    if not compiled.exists():
        raise _ToolFailed("it wrote no compiled model.")
    makers = {op.output.name: op for op in program.operators}
    left = [op for op in read_program(compiled.read_bytes())[0].operators if op.code.isupper()]
    return [makers.get(op.output.name, op) for op in left]


def _vela(folder: Path, program: Program, device: Target) -> list[Fallback]:
    options = ["--accelerator-config", ETHOS_U, "--output-dir", "."]
    _run([sys.executable, "-m", "ethosu.vela", "model.tflite", *options], folder)
    left = _left_on_cpu(folder / "model_vela.tflite", program)
    return [_fallback(op, device.objection(op) or "Vela left it on the CPU") for op in left]


def _edge_tpu(compiler: str, folder: Path, program: Program, device: Target) -> list[Fallback]:
    log = _run([compiler, "--show_operations", "model.tflite"], folder)
    said = dict(re.findall(r"^([A-Z_0-9]+) +\d+ +(?!Mapped)(\S.*)$", log, re.MULTILINE))
    left = _left_on_cpu(folder / "model_edgetpu.tflite", program)
    return [
        _fallback(op, device.objection(op) or said.get(op.code, "the compiler left it on the CPU"))
        for op in left
    ]


def _micro(folder: Path, content: bytes, program: Program, sample: Tensors) -> float:
    runner = TfliteRunner(content, kernels="reference")
    np.savez(folder / "inputs.npz", *(runner.encode(name, sample[name]) for name in runner.inputs))
    # Room for every tensor at once, and for the kernels' scratch buffers.
    arena = 2**20 + len(content) + sum(5 * int(np.prod(t.shape)) for t in program.tensors() if t.data is None)
    _run([sys.executable, "-c", MICRO, str(min(arena, 2**31 - 1)), str(len(runner.outputs))], folder)
    with np.load(folder / "outputs.npz") as found:
        pairs = zip(found.values(), runner.raw(sample).values(), strict=True)
        return max(float(np.abs(ours.astype(np.float64) - theirs).max()) for ours, theirs in pairs)
