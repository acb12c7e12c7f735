"""Shares machines with their owners: pauses, hours, waking and sleep."""
