"""The schedules that a skill declares, and the times at which one fires."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from agentserve.core.clock import Duration, seconds
from agentserve.core.problems import DefinitionError, Problem, quoted
from agentserve.core.values import jsontext
from agentserve.core.values.encoder import to_json
from agentserve.core.values.parameters import Parameters

Overlap: TypeAlias = Literal["skip", "allow"]

# The capital keeps out the other files of a machine's zone folder, such as `localtime`.
_ZONE = re.compile(r"[A-Z][\w+-]{0,31}(/[\w+-]{1,32}){0,2}", re.ASCII)
_LONGEST_LINE = 256
_SHORTEST_INTERVAL = 0.01
_CENTURY = 100 * 365 * 24 * 3600.0
_FIRINGS_COMPARED = 200


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """When a skill runs by itself, as a task. Give one of `cron`, `every` and `at`.

    A mistake stops the server's start-up.
    """

    cron: str | None = None
    """Five fields, as in `0 7 * * MON-FRI`."""
    every: Duration | None = None
    """The time between firings."""
    at: datetime | None = None
    """The time of a single firing, with a zone."""
    tz: str = "UTC"
    """The time zone of the cron line."""
    params: Any = None
    """What the skill is called with."""
    overlap: Overlap = "skip"
    """With `skip`, a firing is passed over while the task of the one before is unfinished."""


class Timing(NamedTuple):
    """One of `cron`, `every` and `at` is set. Times are seconds since the epoch."""

    cron: str | None
    every: float | None
    at: float | None
    tz: str

    @classmethod
    def of(cls, cron: object, every: Any, at: object, tz: object) -> Timing:
        """Raises ValueError, which names the cause."""
        given = [name for name, value in (("cron", cron), ("every", every), ("at", at)) if value is not None]
        if len(given) != 1:
            raise ValueError(f"Give exactly one of cron, every and at, not {' and '.join(given) or 'none'}.")
        zone = _zone(tz)
        if cron is not None:
            return cls(_checked_line(cron, zone), None, None, str(tz))
        if every is not None:
            if not _SHORTEST_INTERVAL <= (length := seconds(every, "every")) <= _CENTURY:
                raise ValueError(f"every is from {_SHORTEST_INTERVAL} s to 100 years, not {length:g} s.")
            return cls(None, length, None, str(tz))
        if not isinstance(at, datetime):
            raise ValueError(f"at is a datetime, not {quoted(at)}.")
        if at.utcoffset() is None:
            raise ValueError(f"at needs a time zone or an offset, as in {at.isoformat()}Z.")
        if not 1970 < at.year < 9999:
            raise ValueError(f"at cannot be in the year {at.year}.")
        return cls(None, None, at.timestamp(), str(tz))

    def first(self, now: float) -> float | None:
        """The first firing of a schedule that is made now. Only an `at` can be in the past."""
        return self.at if self.at is not None else self.after(now, now)

    def after(self, moment: float, origin: float) -> float | None:
        """The first firing that is later than `moment`, if any. `every` counts from `origin`."""
        if self.cron is not None:
            return next(_firings(self.cron, _zone(self.tz), moment), None)
        if self.every is not None:
            # Rounding can make the first of these `moment` itself.
            counts = itertools.count(max(math.floor((moment - origin) / self.every), 0) + 1)
            return next(due for count in counts if (due := origin + count * self.every) > moment)
        return self.at if self.at is not None and self.at > moment else None

    def least_interval(self, now: float) -> float:
        """Between any two of the next firings, leaving daylight saving aside."""
        if self.cron is None:
            return self.every or math.inf
        coming = itertools.islice(_firings(self.cron, UTC, now), _FIRINGS_COMPARED)
        return min((later - earlier for earlier, later in itertools.pairwise(coming)), default=math.inf)


class CompiledSchedule(NamedTuple):
    timing: Timing
    params: str  # JSON text
    overlap: Overlap


def compile_schedules(declared: Any, parameters: Parameters) -> list[CompiledSchedule]:
    """`declared` is a `Schedule` or a list of them. Raises DefinitionError."""
    compiled = []
    for schedule in declared if isinstance(declared, list | tuple) else [declared]:
        if not isinstance(schedule, Schedule):
            raise DefinitionError(
                f'schedule= takes a Schedule, such as Schedule(cron="0 7 * * *"), or a list of them, '
                f"not {quoted(schedule)}."
            )
        try:
            if schedule.overlap not in get_args(Overlap):
                raise ValueError(f'overlap is "skip" or "allow", not {quoted(schedule.overlap)}.')
            timing = Timing.of(schedule.cron, schedule.every, schedule.at, schedule.tz)
            params = to_json({} if schedule.params is None else schedule.params)
            parameters.read(params, jsontext.DEPTH_CEILING)
        except ValueError as error:
            raise DefinitionError(f"its schedule is not valid. {error}") from None
        except Problem as problem:
            raise DefinitionError(f"the params of its schedule do not fit. {problem.detail}") from None
        compiled.append(CompiledSchedule(timing, params.decode(), schedule.overlap))
    return compiled


def _zone(name: object) -> tzinfo:
    if name == "UTC":
        return UTC
    import zoneinfo

    try:
        if isinstance(name, str) and _ZONE.fullmatch(name):
            return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        pass
    raise ValueError(
        f"There is no time zone {quoted(name)} in the server's tzdata. Use a name such as 'Europe/Berlin'."
    )


def _checked_line(cron: object, zone: tzinfo) -> str:
    from cronsim import CronSimError

    if not isinstance(cron, str) or len(cron) > _LONGEST_LINE or len(cron.split()) != 5:
        raise ValueError(
            f"The cron line {quoted(cron)} should have five fields (minute, hour, day of month, month and "
            f"day of week), as in '0 7 * * MON-FRI', and at most {_LONGEST_LINE} characters."
        )
    line = " ".join(cron.split())
    try:
        first = next(_firings(line, zone, datetime.now(UTC).timestamp()), None)
    except CronSimError as error:
        raise ValueError(f"The cron line {quoted(line)} cannot be used: {str(error).lower()}.") from None
    if first is None:
        raise ValueError(f"The cron line {quoted(line)} never fires: no day fits it.")
    return line


def _firings(line: str, zone: tzinfo, after: float) -> Iterator[float]:
    """A line for every hour keeps its pace through a change of the clocks. Any other names times of day."""
    from cronsim import CronSim

    start = datetime.fromtimestamp(after, zone)
    if line.split()[1] == "*":
        moments = (found.timestamp() for found in CronSim(line, start))
    else:  # cronsim's own rule would drop or repeat the times of `0 */2 * * *` and `*/15 2 * * *`
        moments = (_first_reached(found, zone) for found in CronSim(line, start.replace(tzinfo=None)))
    return (moment for moment in moments if moment > after)


def _first_reached(local: datetime, zone: tzinfo) -> float:
    """When the zone's clocks first show that time, or jump over it."""
    while True:
        moment = local.replace(tzinfo=zone, fold=0).timestamp()
        if datetime.fromtimestamp(moment, zone).replace(tzinfo=None) == local:
            return moment
        local += timedelta(minutes=1)
