"""The stock route: `tf.lite.TFLiteConverter`, reached through onnxsim, with int8 boundaries.

    python benchmarks/stock.py MODEL.onnx CALIB.npy OUT.tflite

The model must have fixed shapes and be float32; `corpus.py` prepares one.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxsim


def main(model: str, calib: str, output: str) -> None:
    proto, samples = onnx.load(model), np.load(calib, mmap_mode="r")

    def dataset() -> Iterator[list[np.ndarray]]:
        for sample in samples:
            yield [np.ascontiguousarray(sample.transpose(1, 2, 0)[None])]

    content = onnxsim.export_tflite(
        proto, io_layout="nhwc", int8_quantize=True, representative_dataset=dataset, inference_io_dtype="int8"
    )
    Path(output).write_bytes(content)


if __name__ == "__main__":
    main(*sys.argv[1:])
