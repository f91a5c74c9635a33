"""Labeled image data sets."""
