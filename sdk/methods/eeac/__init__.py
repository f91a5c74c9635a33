"""EEAC: Shapley values of Segment Anything concepts, for any classifier."""
