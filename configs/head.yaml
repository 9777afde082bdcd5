# For when the decode must stay in int8, inside the one file. It needs no data to rewrite the graph.
passes:
  - split_concat
  - normalize_boxes
  - decompose_pools
