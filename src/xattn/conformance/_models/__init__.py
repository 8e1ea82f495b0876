"""Checks of whole layers and models, which need no q, k and v."""
