"""Changes to a trained model: repairs and thresholds."""
