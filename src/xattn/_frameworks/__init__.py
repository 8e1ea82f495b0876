"""Adapts each array library: its arrays, loops, gradients and memory. Nothing here picks a kernel.

A library is imported only when one of its arrays arrives: see `lookup`.
"""
