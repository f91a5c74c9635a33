"""Rendering of a `Figure` as a raster image or an HTML page, independent of the explanation method."""
