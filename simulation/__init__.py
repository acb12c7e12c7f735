"""Runs the whole proxy with a simulated fleet, on a virtual clock, and holds it to its promises.

A seed draws a plan (`setup`, `scenes`), `run` plays it and writes a `history`, and `checks` judge
that history. Only `corral` imports the product.
"""
