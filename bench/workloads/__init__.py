"""One module for each workload. Each has `run(bench)`, which reports its figures."""
