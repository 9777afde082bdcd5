# ImageNet classifiers, with the usual normalisation and the central 224 of 256 pixels.
input:
  resize: center-crop
  crop: 0.875
  color: rgb
  mean: [123.675, 116.28, 103.53]
  std: [58.395, 57.12, 57.375]
task:
  kind: classification
passes:
  - detach_decode
  - fold_focus
  - fold_shuffles
  - decompose_pools
  - equalize_channels
  - clip_ranges
  - widen_channels
  - refit_weights
