"""The model that passes work on, how ONNX files become one, and how it runs in float."""
