"""The probes. Each calls the function under test and reports one kind of fault."""
