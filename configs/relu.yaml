# For devices that run only ReLU. More minutes, and more calibration samples, keep more accuracy.
passes:
  - detach_decode
  - fold_focus
  - fold_shuffles
  - decompose_pools
  - swap_activations: {to: relu}
  - distill: {minutes: 20}
  - equalize_channels
  - clip_ranges
  - widen_channels
  - refit_weights
