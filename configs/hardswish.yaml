# For devices that run HardSwish but not SiLU, Mish or GELU. More minutes keep more accuracy.
passes:
  - detach_decode
  - fold_focus
  - fold_shuffles
  - decompose_pools
  - swap_activations: {to: hardswish, kinds: [silu, mish, gelu]}
  - distill: {minutes: 5}
  - equalize_channels
  - clip_ranges
  - widen_channels
  - refit_weights
