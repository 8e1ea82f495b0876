"""Draws the pictures of docs/recipes.md, by running the page's own code in this folder.

    python docs/images/recipes.py

It downloads GPT-2.
"""

import contextlib
import re
from pathlib import Path

import matplotlib

FOLDER = Path(__file__).parent


def main() -> None:
    page = (FOLDER.parent / "recipes.md").read_text(encoding="utf-8")
    matplotlib.use("agg")
    with contextlib.chdir(FOLDER):
        for code in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
            exec(code, {})


if __name__ == "__main__":
    main()
