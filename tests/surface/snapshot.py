"""The recorded surface, and what counts as breaking it.

A fact is a name and what it is. `OWNER > PART` names a parameter, a flag or a member of its owner.
"""

from pathlib import Path

FILE = Path(__file__).with_name("surface.txt")
REQUIRED = ", required"


def default(owner, value):
    """The fact that a parameter, a setting or a flag has this default."""
    return f"{owner} > default", repr(str(value) if isinstance(value, Path) else value)


def load(file=FILE):
    lines = file.read_text().splitlines() if file.exists() else []
    return dict(line.split(" = ", 1) for line in lines if not line.startswith("#"))


def save(facts, file=FILE):
    lines = (f"{name} = {kind}\n" for name, kind in sorted(facts.items()))
    file.write_text("# Written by `python -m tests.surface`. Users rely on every line.\n" + "".join(lines))


def breaks(recorded, found):
    told = []
    for name, was in recorded.items():
        if name not in found:
            owner = _owner(name)
            if owner not in recorded or owner in found:  # otherwise the owner's own line says it
                told.append(f"{name} was removed or renamed")
        elif not _still_serves(was, found[name]):
            told.append(f"{name} was '{was}' and is now '{found[name]}'")
    for name, kind in found.items():
        if name not in recorded and kind.endswith(REQUIRED) and _owner(name) in recorded:
            told.append(f"{name} is new and required")
    return sorted(told)


def additions(recorded, found):
    return sorted(name for name, kind in found.items() if recorded.get(name) != kind)


def _owner(name):
    return name.rpartition(" > ")[0]


def _still_serves(was, now):
    if now.endswith(REQUIRED) and not was.endswith(REQUIRED):
        return False
    was, now = was.removesuffix(REQUIRED), now.removesuffix(REQUIRED)
    return was == now or (was == "keyword" and now.startswith("positional or keyword"))
