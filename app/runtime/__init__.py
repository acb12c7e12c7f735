"""Plumbing for asyncio programs, with nothing of Corral in it."""
