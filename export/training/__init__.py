"""Training of a SIDE head."""
