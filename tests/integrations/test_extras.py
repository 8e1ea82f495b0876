"""An integration is reached from `import xattn`, and a missing one names its extra."""

from pathlib import Path

import pytest
from backends import need
from scripts import run_python

import xattn


@pytest.mark.parametrize(
    ("extra", "missing"),
    [("transformers", "torch"), ("flax", "jax"), ("torch", "torch"), ("jax", "jax")],
)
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


@pytest.mark.slow
def test_a_transformers_that_cannot_be_used_is_named_with_its_version():
    need("torch")
    version = need("transformers").__version__
    pytest.importorskip("transformers", minversion="5.17")
    too_old, changed = run_python("""
        import sys, xattn
        from transformers import masking_utils

        def attempt():
            try:
                xattn.integrations.transformers
            except ImportError as error:
                print(error)

        transformers = sys.modules["transformers"]
        version, transformers.__version__ = transformers.__version__, "5.9.0"
        attempt()
        transformers.__version__ = version
        del masking_utils.chunked_overlay
        attempt()
    """).splitlines()
    assert "needs transformers 5.17 or later, got 5.9.0" in too_old
    assert '"transformers>=5.17"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f"does not work with transformers {version}" in changed and "chunked_overlay" in changed


def test_an_unknown_integration_is_an_attribute_error():
    assert not hasattr(xattn.integrations, "keras")
