"""What happened to each request, and what each backend was doing, for the last few days."""
