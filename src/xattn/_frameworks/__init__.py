"""Adapts each array library."""
