"""From a model to a TFLite file, and running that file.

`lower` turns a graph into a float `Program`; `quantize` or `floats` gives it its number format;
`flatbuffer` writes it. `convert` does all three.
"""
