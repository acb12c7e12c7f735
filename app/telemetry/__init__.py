"""Logs and metrics. Prompts, answers and secrets never reach them."""
