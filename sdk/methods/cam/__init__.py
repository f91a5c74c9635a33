"""CAM: the class activation map that export adds to a classifier's graph."""
