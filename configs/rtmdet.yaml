# RTMDet as MMDeploy exports it, with NMS in the graph.
# For a person detector, add `classes: [person]` to the task.
input:
  resize: letterbox-corner
  pad: 114
  color: bgr
  mean: [103.53, 116.28, 123.675]
  std: [57.375, 57.12, 58.395]
task:
  kind: detection
  decoder: nms
passes:
  - detach_decode
  - fold_focus
  - fold_shuffles
  - decompose_pools
  - equalize_channels
  - clip_ranges
  - widen_channels
  - refit_weights
