# YOLOX, with the raw output of its own exporter. If the decode is in the graph, use `decoder: yolov5`.
input:
  resize: letterbox-corner
  pad: 114
  color: bgr
  mean: 0
  std: 1
task:
  kind: detection
  decoder: yolox
passes:
  - detach_decode
  - fold_focus
  - fold_shuffles
  - decompose_pools
  - equalize_channels
  - clip_ranges
  - widen_channels
  - refit_weights
