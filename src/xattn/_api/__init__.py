"""The public functions. Each checks its arguments, runs a kernel and shapes the result."""
