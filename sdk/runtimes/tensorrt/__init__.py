"""The TensorRT back end and its engine builder."""
