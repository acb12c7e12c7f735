"""A simulated Ollama, for the tests, the benchmarks and the demo.

It shares no code with Corral, so that a mistake in one cannot hide the same one in the other.
`tests/real/test_contract.py` holds it to the real server's behaviour.
"""
