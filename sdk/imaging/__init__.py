"""Image and video decoding, geometry, and image directories."""
