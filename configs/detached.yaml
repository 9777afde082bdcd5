# Only move the decode to the float tail. It needs no data to rewrite the graph.
passes:
  - detach_decode
