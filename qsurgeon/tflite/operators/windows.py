"""Padding for operators that slide a window over an image."""

from collections.abc import Sequence
from typing import NamedTuple

from qsurgeon.graph.ir import Node
from qsurgeon.tflite.builder import Builder, Unsupported
from qsurgeon.tflite.program import SAME, VALID, Tensor


class Window(NamedTuple):
    """The window's path along one axis of the image."""

    size: int
    steps: int
    extent: int
    """The kernel's size, with the gaps that dilation leaves."""
    stride: int
    before: int

    @property
    def pads(self) -> tuple[int, int]:
        """The padding that is really read. A negative number of cells at the end is never reached."""
        return self.before, (self.steps - 1) * self.stride + self.extent - self.size - self.before

    @property
    def valid(self) -> bool:
        return self.before == 0 and -self.stride < self.pads[1] <= 0

    @property
    def same(self) -> bool:
        """Whether TFLite's SAME, which puts an odd cell at the end, pads just like this."""
        return self.steps == -(-self.size // self.stride) and self.before == max(sum(self.pads), 0) // 2


def require_2d(builder: Builder, node: Node) -> None:
    if (rank := len(builder.graph.shape(node.inputs[0]))) != 4:
        raise Unsupported(f"it is {rank - 2}-D, and only 1-D and 2-D are lowered")


def windows(node: Node, size: Sequence[int], steps: Sequence[int], before: Sequence[int]) -> list[Window]:
    """The paths along height and width of a node's kernel."""
    kernel, strides, dilations = (node.attrs[key] for key in ("kernel_shape", "strides", "dilations"))
    return [
        Window(size[a], steps[a], (kernel[a] - 1) * dilations[a] + 1, strides[a], before[a]) for a in (0, 1)
    ]


def builtin_padding(paths: Sequence[Window]) -> int | None:
    """SAME or VALID, if one of them agrees on every side."""
    if all(path.valid for path in paths):
        return VALID
    return SAME if all(path.same for path in paths) else None


def pad_image(builder: Builder, image: Tensor, paths: Sequence[Window], fill: float = 0) -> Tensor:
    """The image with the padding after which VALID is right."""
    pads = {
        axis: (path.before, 0 if -path.stride < path.pads[1] < 0 else path.pads[1])
        for axis, path in enumerate(paths, 1)
    }
    return builder.pad(image, pads, fill)


def padded(builder: Builder, image: Tensor, paths: Sequence[Window], fill: float = 0) -> tuple[Tensor, int]:
    """The image and the kind of padding, with a padding operator only if neither kind agrees."""
    padding = builtin_padding(paths)
    return (pad_image(builder, image, paths, fill), VALID) if padding is None else (image, padding)
