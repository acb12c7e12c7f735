"""Who used how many tokens, and daily quotas."""
