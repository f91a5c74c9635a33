"""SIDE: evidence from a sparse prototype head, computed in the model's forward pass."""
