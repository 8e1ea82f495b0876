"""The functions under test here stand for users' code, which runs under JAX's default settings."""

import pytest


@pytest.fixture(autouse=True)
def as_users_run_it(rank_promotion_allowed):
    pass
