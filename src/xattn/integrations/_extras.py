"""The error for an integration whose extra is not installed."""

import importlib


def require(extra: str, *packages: str) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ImportError(
                f"xattn.integrations.{extra} needs {package}, which cannot be imported: "
                f'pip install "xattn[{extra}]"',
                name=package,
            ) from error
