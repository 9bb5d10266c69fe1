"""The project that the tutorial's reader ends up with."""

import re

from tests.support.processes import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text()


def save_files(folder):
    for name, code in re.findall(r"Save\s+this\s+as\s+`(\S+)`.*?^```python\n(.*?)^```", PAGE, re.M | re.S):
        (folder / name).write_text(code)
