"""One model name that runs several steps, each where it belongs."""
