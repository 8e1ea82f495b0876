"""An integration is reached from `import xattn`, and a missing one names its extra."""

import pytest
from scripts import run_python

import xattn


@pytest.mark.parametrize(("extra", "missing"), [("transformers", "torch"), ("flax", "jax")])
def test_a_missing_package_names_the_extra(extra, missing):
    message = run_python(f"""
        import sys, xattn
        sys.modules["{missing}"] = None
        try:
            xattn.integrations.{extra}
        except ImportError as error:
            print(error)
    """)
    assert f"needs {missing}" in message and f'pip install "xattn[{extra}]"' in message


def test_an_unknown_integration_is_an_attribute_error():
    assert not hasattr(xattn.integrations, "keras")
