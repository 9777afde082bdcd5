"""Reading the tensors inside a .tflite file as it runs. These runs use LiteRT's own kernels, not XNNPACK."""

from collections.abc import Iterable, Mapping

from qsurgeon.errors import Refused, suggestion
from qsurgeon.graph.ir import Array
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Tensors
from qsurgeon.tflite.convert import build
from qsurgeon.tflite.flatbuffer import read_program, write_program
from qsurgeon.tflite.program import Tensor
from qsurgeon.tflite.run import TfliteRunner


class Inspector:
    """A file from any converter, opened up: `program` and `tensors` give options, scales and weights."""

    def __init__(self, content: bytes) -> None:
        self.runner = TfliteRunner(content, keep_tensors=True)
        self.program, self.tensors = read_program(content)

    def tensor(self, name: str) -> Tensor:
        named = {tensor.name: tensor for tensor in self.tensors} | self.program.inputs | self.program.outputs
        if name not in named:
            raise Refused(f"The .tflite file has no tensor '{name}'.{suggestion(name, named)}")
        return named[name]

    def run(self, feed: Mapping[str, Array]) -> dict[Tensor, Array]:
        """What each tensor held, as the file stores it. `Tensor.dequantize` gives real values."""
        used = set(self.program.tensors())
        computed = {t: index for index, t in enumerate(self.tensors) if t in used and t.data is None}
        return {t: t.data for t in used if t.data is not None} | self.runner.raw(feed, computed)

    def read(self, name: str, feed: Mapping[str, Array], *, raw: bool = False) -> Array:
        """One tensor's values, dequantized unless `raw`."""
        tensor = self.tensor(name)
        stored = self.runner.raw(feed, {name: self.tensors.index(tensor)})[name]
        return stored if raw else tensor.dequantize(stored)


class Trace:
    """A model's body converted, so that its tensors can be read by ONNX name and in ONNX's layout."""

    def __init__(self, model: Model, *, format: str = "int8", target: str = "litert") -> None:
        self.program = build(model, format=format, target=target)
        self.runner = TfliteRunner(write_program(self.program), keep_tensors=True)
        self._index = {tensor: index for index, tensor in enumerate(self.program.tensors())}

    def __call__(self, feed: Mapping[str, Array], names: Iterable[str] | None = None) -> Tensors:
        """The dequantized values of `names`, by default of all in `program.values`."""
        values = {
            name: self.program.values[name] for name in (self.program.values if names is None else names)
        }
        stored = self.runner.raw(feed, {tensor: self._index[tensor] for tensor, _ in values.values()})
        return {
            name: tensor.dequantize(layout.read(stored[tensor])) for name, (tensor, layout) in values.items()
        }
