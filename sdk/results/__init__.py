"""Stored explanations: the record schema, JSONL and Parquet files, and loading."""
