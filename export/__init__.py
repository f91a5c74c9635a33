"""Sidelight's training package: fit a SIDE head in PyTorch, and write model files."""

import lazy_loader

import sdk  # noqa: F401  (disables the telemetry of dependencies before any of them loads)

# `__init__.pyi` lists the public names. Each is imported on first use, so exporting an ONNX file needs no PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
