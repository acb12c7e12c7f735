"""Filter, score, pick: which runners may take a call, and which of them does."""
