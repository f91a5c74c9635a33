"""The ONNX Runtime back ends, for the CPU and for CUDA."""
