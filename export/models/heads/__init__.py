"""The SIDE head, with its two forms of pooling."""
