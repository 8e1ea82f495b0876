"""Test any attention function, and say what is wrong with it."""
