"""Adapting a backbone to a data set before it is frozen: its input size, and fine-tuning where that pays."""

from export.training.finetuning.input_size import select_input_size
from export.training.finetuning.planner import DEFAULT_TIME_BUDGET_SECONDS, AdaptedBackbone, adapt_backbone

__all__ = ["DEFAULT_TIME_BUDGET_SECONDS", "AdaptedBackbone", "adapt_backbone", "select_input_size"]
