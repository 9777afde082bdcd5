"""Rewrite ONNX vision models so that they keep their accuracy as full-int8 TFLite."""
