"""Keeps the backends' models in step."""
