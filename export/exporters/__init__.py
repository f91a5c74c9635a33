"""Writers of model files for SIDE models, external classifiers and the segmenter."""
