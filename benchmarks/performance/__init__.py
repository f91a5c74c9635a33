"""Latency, throughput and memory. Run these on an idle machine."""
