"""Conversion of ONNX graphs to int8 and fp16, and the selection of a precision."""
