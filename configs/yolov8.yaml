# YOLOv8 and its successors, exported without NMS. For a pose model, use `kind: pose`.
input:
  resize: letterbox
  pad: 114
  color: rgb
  mean: 0
  std: 255
task:
  kind: detection
  decoder: yolov8
passes:
  - detach_decode
  - fold_focus
  - fold_shuffles
  - decompose_pools
  - equalize_channels
  - clip_ranges
  - widen_channels
  - refit_weights
