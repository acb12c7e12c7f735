"""Wires the parts together: the two lists of links, and the services."""
