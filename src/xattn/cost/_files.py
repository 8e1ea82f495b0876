"""Get a Hugging Face `config.json` from a disk or from the Hub, as a dict."""

import json
from collections.abc import Mapping
from pathlib import Path

Config = Mapping[str, object]  # The file, or a section of it. Nothing in it has been checked.

MAX_BYTES = 10_000_000
_SLIPS = {
    ("//", "/*", "#"): "Remove the comment",
    ("```",): "Remove the Markdown fence",
    ("<",): "It looks like a web page: save the raw file",
    ("'", "True", "False", "None"): "It looks like a Python dict: save it with json.dump",
}


class ConfigError(ValueError):
    """A config cannot be read or counted. The message names the cause."""


def load(path: Path) -> Config:
    """Parse the file at `path`, or the `config.json` in that folder."""
    try:
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise ConfigError("the file is over 10 MB, and a config.json is a few kB")
    try:
        config = json.loads(data)  # Given bytes, it reads a BOM, UTF-16 and UTF-32.
    except RecursionError as error:
        raise ConfigError("the JSON is nested too deeply to be a config.json") from error
    except json.JSONDecodeError as error:
        raise ConfigError(f"the file is not valid JSON: {error}{_likely_cause(error)}") from error
    except ValueError as error:
        raise ConfigError(f"the file is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ConfigError("the JSON is not an object of sizes, as a config.json is")
    return config


def _likely_cause(error: json.JSONDecodeError) -> str:
    """What is usually behind the text at which the parser stopped."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before and not rest:
        return ". It is empty"
    if before.endswith(",") and rest.startswith(("}", "]")):
        return ". Remove the comma before the closing bracket"
    return next((f". {advice}" for start, advice in _SLIPS.items() if rest.startswith(start)), "")


def download(name: str) -> Path:
    """Fetch only the `config.json` of a Hub model, into the Hub's cache."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ConfigError(
            "--model needs huggingface_hub: pip install 'xattn[hub]', or pass --config FILE"
        ) from error
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # Its errors, and its HTTP client's, share no narrower base.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ConfigError(
            f"cannot get config.json from the Hub: {reason} "
            "(check the name; a gated model needs `hf auth login`; a local file is --config FILE)"
        ) from error
