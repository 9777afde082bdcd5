"""The whole job on a small synthetic detector, with nothing to download."""

from dataclasses import replace
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qsurgeon.commands.apply import Applied, apply
from qsurgeon.demo_data import DETECTOR, RECIPE
from qsurgeon.demo_data.shapes import write_images
from qsurgeon.recipe import load_recipe

CALIBRATION_SEEDS = range(1000, 1064)
EVALUATION_SEEDS = range(200)


def demo(*, output: str | Path | None = None) -> Applied:
    """Apply the default recipe to a detector that was trained on drawn shapes, and score it on new ones.

    The saved folder also holds the float detector and its calibration samples, to try other commands on.
    """
    Applied.check_output(output)
    recipe = replace(load_recipe("default"), settings=load_recipe(RECIPE).settings)
    with TemporaryDirectory(prefix="qsurgeon-") as scratch:
        calib, evaluation, labels = (Path(scratch, name) for name in ("calib", "val", "val.json"))
        write_images(calib, CALIBRATION_SEEDS)
        write_images(evaluation, EVALUATION_SEEDS, labels)
        result = apply(recipe, DETECTOR, calib=calib, eval=evaluation, labels=labels)
    result.job.notes.append(
        "This detector and its images are synthetic. The scores show how qsurgeon works, "
        "not what a real model will gain."
    )
    array = BytesIO()
    np.save(
        array, np.concatenate([value for sample in result.job.pipeline.samples for value in sample.values()])
    )
    result.extras |= {DETECTOR.name: DETECTOR.read_bytes(), "calib.npy": array.getvalue()}
    if output is not None:
        result.save(output)
    return result
