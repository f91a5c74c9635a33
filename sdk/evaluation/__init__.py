"""Metrics, verification and latency measurement of exported models."""
