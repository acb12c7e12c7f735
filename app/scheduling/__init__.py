"""Decides where and when each call runs. It does no I/O, and is told the time."""
