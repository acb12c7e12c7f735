"""What Ollama, OpenAI and Anthropic say and mean on the wire. Nothing here does I/O."""
