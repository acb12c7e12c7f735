"""Outbound HTTP, and the drivers that talk to backends."""
