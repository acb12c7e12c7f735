"""Runs every row of a table through the fleet."""
