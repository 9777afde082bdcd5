# The best general recipe. It needs calibration samples, and no task or labels.
passes:
  - detach_decode
  - fold_focus
  - fold_shuffles
  - decompose_pools
  - equalize_channels
  - clip_ranges
  - widen_channels
  - refit_weights
