"""The ways to run a call. `table` lists them, and is the only place that chooses one."""
