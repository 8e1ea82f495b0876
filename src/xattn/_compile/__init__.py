"""Turns the core into native code. Start with `trace`, which records a pass as an `ir.Program`."""
