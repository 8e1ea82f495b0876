"""Declares the function under test, plans the probes and runs them."""
