"""Converting a trained classifier to a SIDE model, by distillation on its own frozen feature map."""
