"""Sidelight's inference package: explanations from an exported model, without PyTorch."""

import os

import lazy_loader

# These libraries report usage unless it is disabled before they load. Worker processes inherit the settings.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# `__init__.pyi` lists the public names. Each is imported on first use, so `sidelight --help` does not load NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
