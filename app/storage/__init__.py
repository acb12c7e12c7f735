"""SQLite files, and what Corral remembers across restarts other than conversations."""
