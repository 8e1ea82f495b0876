"""Traces a user's score or mask function into the text that `_core.functions` evaluates.

`trace` calls the function on `symbols` and writes down its steps. Each operation goes through the
`namespace`, which finds it in `elementwise` or `tables`. `pytorch` gives those PyTorch's names, and
`special` adds the elementwise functions that only PyTorch has.

It runs on every call, so a changed number or array is never missed. It is plain Python, which
``torch.compile`` can follow.
"""
