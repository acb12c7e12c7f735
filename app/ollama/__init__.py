"""What Ollama says and means on the wire. Nothing here does I/O."""
