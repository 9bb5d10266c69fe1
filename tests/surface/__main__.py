"""`python -m tests.surface` records additions to the public surface. It refuses to record a break."""

import sys

from tests.surface import snapshot
from tests.surface.reading import read_surface


def record(found, file=snapshot.FILE):
    recorded = snapshot.load(file)
    if broken := snapshot.breaks(recorded, found):
        sys.exit("\n".join(["Nothing was recorded, since these would break what was released:", *broken]))
    snapshot.save(found, file)
    print(*snapshot.additions(recorded, found) or ["Nothing is new."], sep="\n")


if __name__ == "__main__":
    record(read_surface())
