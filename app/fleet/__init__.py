"""Keeps the picture of the fleet current, and answers for it as one server."""
