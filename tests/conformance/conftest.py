"""The functions under test here stand for users' code, which runs under JAX's default settings."""

import importlib.util

import pytest


@pytest.fixture(autouse=True)
def rank_promotion_allowed(monkeypatch):
    if importlib.util.find_spec("jax") is None:
        yield
        return
    with importlib.import_module("jax").numpy_rank_promotion("allow"):
        monkeypatch.setenv("JAX_NUMPY_RANK_PROMOTION", "allow")  # for the command's own process
        yield
