"""An event loop with a virtual clock and network, on which real asyncio programs run unchanged."""
