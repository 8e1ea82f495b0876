"""The code generator for CPUs. Start with `kernel`, which emits the loops around a program."""
