"""Lets Ollama's clients use a server that speaks only OpenAI's API."""
