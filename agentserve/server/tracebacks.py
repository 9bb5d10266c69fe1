"""Shows where the user's own code stopped start-up."""

from __future__ import annotations

import traceback
from pathlib import Path

from agentserve.core.problems import SetupError


def print_users_traceback(error: SetupError) -> None:
    """Where the user's code caused it, from the first frame that is neither ours nor the import machinery's."""
    cause = error.__cause__
    if cause is None:
        return
    library = Path(traceback.__file__).parent
    ours = (
        f"{Path(__file__).parents[1]}/",
        "<frozen",
        str(library / "contextlib"),
        str(library / "importlib"),
    )
    frames = cause.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    traceback.print_exception(type(cause), cause, frames)
