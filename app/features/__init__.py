"""What Corral offers beyond relaying. Each is a link of the chain, a service, or both."""
