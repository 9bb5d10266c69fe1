import time
from email.utils import formatdate

import pytest

from agentserve.core.meta import retry_after


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (" 120 ", 120),
        (0.5, 0.5),
        ("-3", 0),
        ("9" * 400, 2**31),
        (formatdate(1_700_000_090, usegmt=True), 90),
        (time.asctime(time.gmtime(1_700_000_090)), 90),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 0),
        *((unreadable, 7) for unreadable in (None, "", "soon", "nan", "²", "Sun, 32 Nov 1994 08:49:37 GMT")),
    ],
    ids=lambda value: str(value)[:30],
)
def test_it_is_a_number_or_a_date_or_else_the_default(value, seconds, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_700_000_000)
    assert retry_after(value, 7) == seconds
