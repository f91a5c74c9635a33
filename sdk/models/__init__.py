"""What is stored with a model: its card, companion and gallery, and the description of an external classifier."""
