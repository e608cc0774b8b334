"""Retakes the screenshots with chromium, from the pages that `python -m tests.manual` left in build/manual/."""

import subprocess
import tempfile
from pathlib import Path

from tests.conftest import ROOT

# Styles that hide all of a page but its headline figures, or all but its drawing of the rounds.
_TOP = ".tiles ~ * { display: none }"
_DRAWING = "[aria-label$='each round']"
_FLOW = f"body :not({_DRAWING}, {_DRAWING} *, :has({_DRAWING})) {{ display: none }}"
# Each picture's page, its style, and its height in pixels.
PICTURES = {
    "evaluation": ("lender/*/*/evaluation", _TOP, 440),
    "card": ("lender/*/*/model/2*", _FLOW, 440),
    "night": ("lender/*/*/runs/2025-03-04", _TOP, 350),
    "scorecard": ("scorecard/*/*/model/2*", _TOP, 400),
    "rating-plan": ("insurer/*/*/model/2*", _TOP, 390),
}


def take(name, folder, style, height):
    [page] = (ROOT / "build/manual").glob(f"{folder}/report.html")
    html = page.read_text(encoding="utf-8") + f"<style>body {{ padding-top: 16px }} {style}</style>"
    with tempfile.TemporaryDirectory() as scratch:
        (copy := Path(scratch, "page.html")).write_text(html, encoding="utf-8")
        flags = "--headless --no-sandbox --hide-scrollbars --disable-lcd-text --disable-background-networking"
        sizes = f"--user-data-dir={scratch}", f"--window-size=900,{height}"
        target = f"--screenshot={ROOT / 'docs/images' / name}.png"
        subprocess.run(
            ["chromium", *flags.split(), *sizes, target, copy.as_uri()], check=True, capture_output=True
        )


if __name__ == "__main__":
    for name, picture in PICTURES.items():
        take(name, *picture)
