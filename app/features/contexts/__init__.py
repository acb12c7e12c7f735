"""Long prompts: the policy for them, each name's window, token counts, and what is remembered."""
