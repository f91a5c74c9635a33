"""Segmentation of an image into concepts with Segment Anything."""
