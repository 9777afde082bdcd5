"""Pictures of coloured shapes, drawn from a seed, with the box and class of each shape."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

SIZE = 128
CLASSES = ("disc", "square", "triangle", "star")
FIRST_TRAINING_SEED = 1_000_000  # the detector never saw a picture with a smaller seed

_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class Scene:
    """An RGB picture, its boxes as x0, y0, x1, y1 in pixels, and their indices into `CLASSES`."""

    image: np.ndarray
    boxes: np.ndarray
    classes: np.ndarray


def draw(seed: int) -> Scene:
    """One to five shapes on a mottled background."""
    rng = np.random.default_rng(seed)
    patches = rng.uniform(40, 215, 3) + rng.normal(0, 22, (5, 5, 3))
    image = cv2.resize(patches.clip(0, 255).astype(np.uint8), (SIZE, SIZE))
    placed: list[tuple[np.ndarray, float]] = []
    boxes, classes = [], []
    for _ in range(rng.integers(2, 6)):
        radius = rng.uniform(9, 28)
        centre = rng.uniform(radius, SIZE - radius, 2)
        if any(np.linalg.norm(centre - other) < 0.8 * (radius + reach) for other, reach in placed):
            continue
        kind = int(rng.integers(len(CLASSES)))
        corners = centre + radius * _outline(CLASSES[kind], rng.uniform(0, 2 * np.pi))
        behind = image[int(centre[1]), int(centre[0])]
        colour = (behind + rng.uniform(60, 195, 3)) % 255
        # OpenCV puts a pixel's centre at whole coordinates; boxes put its corner there.
        points = np.rint((corners - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.fillPoly(image, [points], colour.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)
        placed.append((centre, radius))
        boxes.append([*corners.min(0), *corners.max(0)])
        classes.append(kind)
    noisy = image + rng.integers(-8, 9, image.shape, np.int16)
    return Scene(noisy.clip(0, 255).astype(np.uint8), np.array(boxes, np.float32), np.array(classes))


def write_images(folder: Path, seeds: Iterable[int], labels: Path | None = None) -> None:
    """Write one PNG a seed into `folder`, and their boxes as COCO JSON to `labels`."""
    folder.mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for seed in seeds:
        scene, name = draw(seed), f"{seed:06}.png"
        _, png = cv2.imencode(".png", cv2.cvtColor(scene.image, cv2.COLOR_RGB2BGR))
        (folder / name).write_bytes(png.tobytes())
        images.append({"id": seed, "file_name": name, "width": SIZE, "height": SIZE})
        for (x0, y0, x1, y1), kind in zip(scene.boxes.tolist(), scene.classes.tolist(), strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": seed,
                    "category_id": kind + 1,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": (x1 - x0) * (y1 - y0),
                    "iscrowd": 0,
                }
            )
    if labels is not None:
        categories = [{"id": kind + 1, "name": name} for kind, name in enumerate(CLASSES)]
        labels.write_text(
            json.dumps({"images": images, "annotations": annotations, "categories": categories})
        )


def _outline(name: str, turn: float) -> np.ndarray:
    """The corners of a shape inside the unit circle."""
    radii = np.array({"disc": [1] * 40, "square": [1] * 4, "triangle": [1] * 3, "star": [1, 0.45] * 5}[name])
    angles = turn + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii[:, None]
