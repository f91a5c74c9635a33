"""The back end for live PyTorch modules. No other part of `sdk` imports torch."""
