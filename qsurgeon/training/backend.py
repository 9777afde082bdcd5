"""TensorFlow, imported without its log noise. Settings already in the environment win."""

import os
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it announces itself whatever the log level
# These layers are too small to share between cores; one sample a core is half again as fast.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

import tensorflow as tf

Tensor = Any

__all__ = ["Tensor", "tf"]
