"""Train the demo detector on drawn shapes and write qsurgeon/demo_data/detector.onnx.

    pip install torch
    python scripts/train_demo.py

It is built like the small YOLOs, with the habits that break them in int8: SiLU, depthwise Convs,
5/9/13 pools, and one output that joins boxes in pixels with scores.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from qsurgeon.demo_data import DETECTOR, shapes

LEVELS = ((8, 22.0), (16, 44.0))  # stride and anchor side, in pixels
FIELDS = 5 + len(shapes.CLASSES)
PICTURES = 12_000
BATCH = 32


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


def separable(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(conv(inputs, inputs, 3, stride, groups=inputs), conv(inputs, outputs))


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv(3, 8, 3, 2), conv(8, 16, 3, 2), conv(16, 32, 3, 2))
        self.fine = separable(32, 32)
        self.down = separable(32, 64, 2)
        self.coarse = nn.Sequential(separable(64, 64), separable(64, 64))
        self.squeeze = conv(64, 24)
        self.pooled = conv(96, 64)
        self.lateral = conv(64, 32)
        self.merge = conv(64, 32)
        self.heads = nn.ModuleList(
            nn.Sequential(separable(width, width), nn.Conv2d(width, FIELDS, 1)) for width in (32, 64)
        )
        for head in self.heads:
            nn.init.constant_(head[1].bias[4:5], -4.0)  # nearly every cell is empty

    def logits(self, images: Tensor) -> list[Tensor]:
        """For each level: batch, cells, fields."""
        fine = self.stem(images)
        fine = fine + self.fine(fine)
        coarse = self.down(fine)
        coarse = self.squeeze(coarse + self.coarse(coarse))
        pools = [functional.max_pool2d(coarse, size, 1, size // 2) for size in (5, 9, 13)]
        coarse = self.pooled(torch.cat([coarse, *pools], 1))
        fine = self.merge(torch.cat([fine, functional.interpolate(self.lateral(coarse), scale_factor=2)], 1))
        return [
            head(x).flatten(2).transpose(1, 2) for head, x in zip(self.heads, (fine, coarse), strict=True)
        ]

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([decode(x, *level) for x, level in zip(self.logits(images), LEVELS, strict=True)], 1)


def cell_corners(stride: int) -> Tensor:
    steps = np.arange(shapes.SIZE // stride, dtype=np.float32)
    return torch.from_numpy(np.stack(np.meshgrid(steps, steps), -1).reshape(1, -1, 2))


def decode(logits: Tensor, stride: int, anchor: float) -> Tensor:
    """Centre and size in pixels, objectness, classes."""
    offset, size, scores = logits.sigmoid().split([2, 2, FIELDS - 4], -1)
    centre = (offset * 2 + (cell_corners(stride) - 0.5)) * stride
    return torch.cat([centre, (size * 2) ** 2 * anchor, scores], -1)


def assign(scene: shapes.Scene, stride: int, anchor: float) -> np.ndarray:
    """For each cell: the box it should predict and its class, or class -1."""
    centres = (cell_corners(stride)[0].numpy() + 0.5) * stride
    wanted = np.full((len(centres), 5), -1, np.float32)
    for box, kind in zip(scene.boxes, scene.classes, strict=True):
        if 0.55 < (box[2:] - box[:2]).mean() / anchor < 1.6:
            near = np.linalg.norm(centres - (box[:2] + box[2:]) / 2, axis=1) < 0.9 * stride
            wanted[near] = [*box, kind]
    return wanted


def level_loss(logits: Tensor, wanted: Tensor, stride: int, anchor: float) -> Tensor:
    used = wanted[..., 4] >= 0
    found, truth = decode(logits, stride, anchor)[used], wanted[used]
    low, high = found[:, :2] - found[:, 2:4] / 2, found[:, :2] + found[:, 2:4] / 2
    shared = (torch.min(high, truth[:, 2:4]) - torch.max(low, truth[:, :2])).clamp(min=0).prod(1)
    iou = shared / (found[:, 2:4].prod(1) + (truth[:, 2:4] - truth[:, :2]).prod(1) - shared)
    objectness = torch.zeros_like(logits[..., 4]).masked_scatter(used, iou.detach())
    classes = functional.one_hot(truth[:, 4].long(), len(shapes.CLASSES)).float()
    entropy = functional.binary_cross_entropy_with_logits
    scores = entropy(logits[..., 4], objectness, reduction="sum")
    scores = scores + entropy(logits[used][:, 5:], classes, reduction="sum")
    return (4 * (1 - iou).sum() + scores) / used.sum()


def train(steps: int) -> Detector:
    torch.manual_seed(0)
    scenes = [shapes.draw(shapes.FIRST_TRAINING_SEED + i) for i in range(PICTURES)]
    images = torch.from_numpy(np.stack([scene.image for scene in scenes])).permute(0, 3, 1, 2)
    wanted = [torch.from_numpy(np.stack([assign(scene, *level) for scene in scenes])) for level in LEVELS]
    model = Detector().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.015, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        batch = torch.randint(PICTURES, (BATCH,))
        levels = zip(model.logits(images[batch] / 255), wanted, LEVELS, strict=True)
        loss = sum(level_loss(logits, truth[batch], *level) for logits, truth, level in levels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return model.eval()


def export(model: Detector, path: Path) -> None:
    written = io.BytesIO()
    example = torch.zeros(1, 3, shapes.SIZE, shapes.SIZE)
    names = {"input_names": ["images"], "output_names": ["detections"]}
    torch.onnx.export(model, (example,), written, opset_version=17, dynamo=False, **names)
    proto = onnx.load_from_string(written.getvalue())
    onnx.helper.set_model_props(proto, {"names": str(dict(enumerate(shapes.CLASSES)))})
    onnx.save(proto, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--output", type=Path, default=DETECTOR)
    arguments = parser.parse_args()
    export(train(arguments.steps), arguments.output)
