"""Corral makes several Ollama servers behave as one."""

__version__ = "0.1.0"
