# YOLOv5, and other detectors whose rows hold a box, an objectness and class scores.
input:
  resize: letterbox
  pad: 114
  color: rgb
  mean: 0
  std: 255
task:
  kind: detection
  decoder: yolov5
passes:
  - detach_decode
  - fold_focus
  - fold_shuffles
  - decompose_pools
  - equalize_channels
  - clip_ranges
  - widen_channels
  - refit_weights
