"""Conversations that are kept by ID, so that a client sends only its new message."""
