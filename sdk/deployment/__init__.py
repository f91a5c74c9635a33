"""Files that deploy a model on a target machine."""
