"""Traces a user's score or mask function into the text that `_core.functions` evaluates.

It runs on every call, so a changed Python number is never missed. It is plain Python, which
``torch.compile`` can follow.
"""
