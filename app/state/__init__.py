"""What Corral remembers across restarts, other than conversations."""
