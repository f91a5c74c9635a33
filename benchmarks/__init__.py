"""Sidelight's benchmarks. Run them with `python -m benchmarks NAME... DATA`, or with `--quick` in place of `DATA`."""

import sdk  # noqa: F401  # disables the telemetry of ONNX Runtime and Hugging Face before a baseline imports them
