"""The SIDE head as ONNX nodes. `export.models.heads` and `export.models.novelty` state the formulas."""
