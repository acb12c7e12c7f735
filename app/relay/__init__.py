"""Turns a call into an answer, through as many attempts as it takes."""
