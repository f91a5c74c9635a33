"""Conversion of a decoded frame to a model input and a preview."""
