"""Accuracy of the models, and faithfulness of their explanations."""
