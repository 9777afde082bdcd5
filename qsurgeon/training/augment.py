"""New pictures from the calibration samples, which are already preprocessed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod

import cv2
import numpy as np

from qsurgeon.data.images import Canvas
from qsurgeon.fitting.attention import Attention
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.runtime import Tensors

CACHE_BYTES = 600_000_000
SPOTS = 32


def sole_canvas(graph: Graph) -> Canvas | None:
    """The graph's input, if it has only one and that is a single picture."""
    canvas = Canvas.of(graph)
    return canvas if canvas and len(graph.inputs) == 1 and canvas.shape[:-3] in ((), (1,)) else None


class Augmenter:
    """Zooms, turns, flips, recolours, joins and blends pictures. Other inputs are only blended."""

    def __init__(self, graph: Graph, samples: Sequence[Tensors], attention: Attention) -> None:
        self._samples, self._attention, self._canvas = samples, attention, sole_canvas(graph)
        if canvas := self._canvas:
            self._picture = lru_cache(CACHE_BYTES // (4 * prod(canvas.shape)))(
                partial(_picture, canvas, samples)
            )
            some = np.stack([self._picture(index)[::2, ::2] for index in range(min(len(samples), 32))])
            self._low, self._high = some.min((0, 1, 2)), some.max((0, 1, 2))

    def draw(self, seed: Sequence[int], graph: Graph) -> Tensors:
        """A made-up sample, of the size that `graph` takes."""
        random, canvas = np.random.default_rng(seed), self._canvas
        if not canvas:
            first, second = (self._samples[int(i)] for i in random.integers(len(self._samples), size=2))
            share = random.beta(0.4, 0.4)
            blends = {name: share * first[name] + (1 - share) * second[name] for name in graph.inputs}
            return {name: blend.astype(first[name].dtype) for name, blend in blends.items()}
        canvas = replace(canvas, shape=graph.shape(canvas.name))
        picture = self._mosaic(random, *canvas.size)
        if random.random() < 0.25:
            picture += random.uniform(0.15, 0.5) * (self._view(random, *canvas.size) - picture)
        picture = picture.clip(self._low, self._high).astype(canvas.dtype, copy=False)
        return {canvas.name: (np.moveaxis(picture, 2, 0) if canvas.planar else picture).reshape(canvas.shape)}

    def _mosaic(self, random: np.random.Generator, height: int, width: int) -> Array:
        rows, columns = (
            [0, round(size * random.uniform(0.3, 0.7)), size] if random.random() < 0.4 else [0, size]
            for size in (height, width)
        )
        tiles = [
            [self._view(random, h, w) for w in np.diff(columns).tolist()] for h in np.diff(rows).tolist()
        ]
        return np.concatenate([np.concatenate(row, 1) for row in tiles])

    def _view(self, random: np.random.Generator, height: int, width: int) -> Array:
        index = int(random.integers(len(self._samples)))
        source = self._picture(index)
        size, view = np.array(source.shape[1::-1]), np.array([width, height])
        steps = np.exp(random.uniform(-0.5, 0.55) + random.normal(0, 0.08, 2))  # source pixels a pixel
        turn = random.normal(0, 0.15) * (random.random() < 0.5)
        linear = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]) * steps
        linear[:, 0] *= random.choice([-1, 1])
        # Look near something that matters, and past the picture's edge only if the view is larger.
        spot = random.choice(self._attention.positions(index, (1, SPOTS, SPOTS), 256))
        aim = np.array(divmod(spot, SPOTS))[::-1] / SPOTS * size + random.uniform(-0.3, 0.3, 2) * view * steps
        room = np.maximum(size - steps * view, 0) / 2
        centre = size / 2 + np.clip(aim - size / 2, -room, room)
        affine = np.column_stack([linear, centre - linear @ view / 2])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        warped = cv2.warpAffine(source, affine, (width, height), flags=flags, borderMode=cv2.BORDER_REFLECT)
        if random.random() < 0.7:
            warped = cv2.transform(warped, self._recolouring(random))
        return warped.reshape(height, width, -1)

    def _recolouring(self, random: np.random.Generator) -> Array:
        """An affine map of colours: saturation, hue, contrast and brightness."""
        count, span = len(self._low), np.maximum(self._high - self._low, 1e-12)
        grey = np.full((count, count), 1 / count)
        tint = np.eye(count) * random.uniform(0.5, 1.5) + random.normal(0, 0.3, (count, count))
        mix = (grey + tint @ (np.eye(count) - grey)) * np.exp(random.normal(0, 0.2))
        mix = span[:, None] * mix / span
        middle = self._low + 0.45 * span
        return np.column_stack([mix, middle - mix @ middle + random.normal(0, 0.07) * span])


def _picture(canvas: Canvas, samples: Sequence[Tensors], index: int) -> Array:
    """A sample as rows, columns and colours."""
    values = samples[index][canvas.name].reshape(canvas.shape[-3:])
    return np.ascontiguousarray(np.moveaxis(values, 0, 2) if canvas.planar else values, np.float32)
