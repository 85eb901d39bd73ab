"""The dispatcher's own agents, which take the tasks of `run_parallel`."""
