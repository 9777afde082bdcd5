"""A small synthetic detector, and the drawn shapes it was trained on, for `qsurgeon demo`."""

from pathlib import Path

DETECTOR = Path(__file__).with_name("detector.onnx")
RECIPE = Path(__file__).with_name("recipe.yaml")
