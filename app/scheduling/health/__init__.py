"""Whether a backend works, and whose fault a failure was."""
