"""The files that `apply` writes for one converted model, and their entry in the manifest."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from qsurgeon.graph.ir import Graph
from qsurgeon.graph.model import Model
from qsurgeon.graph.proto import to_proto
from qsurgeon.tflite.convert import lower_tail
from qsurgeon.tflite.run import boundary

LIBRARIES = ("qsurgeon", "onnx", "onnxruntime", "ai-edge-litert", "numpy")


@dataclass(frozen=True)
class Artifact:
    model: Model
    content: bytes | None
    """The .tflite; None if there were no samples to convert with."""
    io: str
    suffix: str = ""
    """What tells this format's files from the main ones."""
    tail_suffix: str = ""
    """Empty where the main tail serves this format too."""

    @property
    def name(self) -> str:
        return f"model{self.suffix}.tflite"

    @property
    def tail_name(self) -> str | None:
        inside = self.io == "float" and self.content is not None
        return f"tail{self.tail_suffix}.onnx" if self.model.has_tail and not inside else None

    def files(self) -> dict[str, bytes]:
        files = {self.name: self.content} if self.content else {}
        if self.tail_name:
            files[self.tail_name] = onnx_bytes(self.model.tail)
            if self.content and (tail := lower_tail(self.model)):
                files[f"tail{self.tail_suffix}.tflite"] = tail
        return files

    def describe(self) -> dict[str, Any]:
        sides = boundary(self.content) if self.content else interface(self.model.body)
        return {"tflite": self.name if self.content else None, "tail": self.tail_name, **sides}


def interface(graph: Graph) -> dict[str, list[dict[str, Any]]]:
    """A float graph's inputs and outputs. A size of -1 depends on the data."""
    return {
        side: [
            {"name": name, "shape": graph.types[name].shape, "dtype": graph.types[name].dtype.name}
            for name in names
        ]
        for side, names in (("inputs", graph.inputs), ("outputs", graph.outputs))
    }


def onnx_bytes(graph: Graph, metadata: dict[str, str] | None = None) -> bytes:
    return to_proto(graph, metadata).SerializeToString()


def versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}
