"""What is learned of backends' speeds, slots, memory and caches."""
