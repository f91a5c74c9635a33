"""The PyTorch SIDE model: backbone, head, recipe, thresholds and checkpoint."""
