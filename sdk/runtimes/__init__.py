"""Inference back ends. Only this package imports a vendor's inference API."""
