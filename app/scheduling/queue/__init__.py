"""The order in which waiting calls are served."""
