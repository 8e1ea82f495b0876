"""Draws the gallery of docs/variants.md from the page's own code.

    python docs/images/draw_variants.py

The picture ``NAME.png`` shows the page's variable ``NAME``, which ends in ``_mask`` or ``_bias``.
"""

import re
from pathlib import Path

import numpy as np
from matplotlib import colormaps, image

import xattn

FOLDER = Path(__file__).parent
TOKENS, PIXELS_PER_TOKEN = 64, 3


def shades(name: str, function: object) -> np.ndarray:
    """A number from 0 to 1 for each pair. With one key, lse is that key's score."""
    x, is_mask = np.zeros((TOKENS, 1)), name.endswith("_mask")
    if is_mask:
        return (xattn.attention_weights(x, x, mask_mod=function) > 0).astype(float)
    options = {"score_mod": function, "return_lse": True, "implementation": "dense"}
    columns = [xattn.attention(x, x, x, mask=keep, **options)[1] for keep in np.eye(TOKENS) > 0]
    scores = np.stack(columns, axis=1)
    return (scores - scores.min()) / np.ptp(scores)


def main() -> None:
    page, variables = (FOLDER.parent / "variants.md").read_text(encoding="utf-8"), {}
    for code in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(code, variables)
    for name in re.findall(r"\]\(images/(\w+)\.png\)", page):
        pixels = np.kron(shades(name, variables[name]), np.ones((PIXELS_PER_TOKEN,) * 2))
        colours = colormaps["Blues"](0.12 + 0.78 * pixels)
        image.imsave(FOLDER / f"{name}.png", colours, metadata={"Software": None})


if __name__ == "__main__":
    main()
