import re

from tests.support.processes import ROOT


def test_every_test_that_the_conformance_pages_name_exists():
    text = "".join(page.read_text() for page in ROOT.glob("docs/conformance*.md"))
    named = set(re.findall(r"`(tests/[\w/]+\.py)::(\w+)`", text))
    assert named
    assert [(file, name) for file, name in named if f"def {name}(" not in (ROOT / file).read_text()] == []
