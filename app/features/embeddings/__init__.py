"""Shares one large call for vectors between backends."""
