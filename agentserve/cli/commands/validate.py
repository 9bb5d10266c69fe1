"""`agentserve validate`."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import typer

from agentserve.cli.groups import with_groups
from agentserve.cli.output import REFUSED, AsJson, print_json, printable, run
from agentserve.cli.reach import AccessFlags, Checks, Reach
from agentserve.cli.sources import is_url, names_a_document, origin_uri, read_file
from agentserve.client.errors import FetchFailed, UntrustedDescriptor
from agentserve.client.resolution import origin_of
from agentserve.client.resolving.resolver import Resolver
from agentserve.core.problems import Problem
from agentserve.descriptors.reading.recognition import COMPANION_MARKS, TITLES, Kind, kind_of
from agentserve.descriptors.reading.validation import Fault, parse_saved, validate, warnings


@with_groups
def command(
    source: Annotated[str, typer.Argument(metavar="FILE|URL", help="A document, or - for standard input.")],
    kind: Annotated[
        Kind | None, typer.Option("--format", help="Check it as this format. Default: recognised.")
    ] = None,
    *,
    access: AccessFlags,
    checks: Checks,
    as_json: AsJson = False,
) -> None:
    """Check a discovery document, and list every fault with its JSON pointer. Exits with 1 if it has any."""
    signed = False
    if is_url(source):
        reach = Reach(origin_uri(source), access)
        resolver = reach.resolver(checks)
        (kind, faults, warned), signed = run(_check_url(resolver, source, reach.headers, kind), as_json)
        if kind in COMPANION_MARKS and checks.signed_only:
            faults.append(Fault("", "It is not signed, and a signature is required."))
    elif "://" in source:
        raise typer.BadParameter("Give a file, or the https:// URL of a document. `resolve` shows a URI's.")
    else:
        checks.refuse_for_a_file()
        kind, faults, warned = _check(read_file(source), "The file", kind)
    if as_json:
        verdict = {"format": kind, "valid": not faults, "signed": signed, "errors": _listed(faults)}
        print_json(verdict | ({"warnings": _listed(warned)} if warned else {}))
    else:
        title = TITLES[kind] if kind else "discovery document"
        count = f"{len(faults)} fault{'' if len(faults) == 1 else 's'}"
        print(
            f"Not a valid {title}: {count}." if faults else f"A valid {title}{', signed' if signed else ''}."
        )
        for fault in faults:
            print(printable(f"  {fault}"))
        for warning in warned:
            print(printable(f"  warning: {warning}"))
    if faults:
        raise typer.Exit(REFUSED)


class _Findings(NamedTuple):
    kind: Kind | None
    faults: list[Fault]
    warnings: list[Fault]


def _listed(faults: list[Fault]) -> list[dict[str, Any]]:
    return [{name: value for name, value in one._asdict().items() if value is not None} for one in faults]


def _check(content: bytes, what: str, kind: Kind | None) -> _Findings:
    try:
        document, repeats = parse_saved(content, what)
    except Problem as problem:
        return _Findings(kind, [Fault("", problem.detail)], [])
    kind = kind or kind_of(document)
    return _Findings(kind, [*repeats, *validate(document, kind)], warnings(document, kind))


async def _fetch(resolver: Resolver, url: str, headers: dict[str, Any]) -> bytes:
    try:
        return (await resolver.documents.fetch(url, headers)).content
    except FetchFailed as error:
        if "answered" not in error.extensions or names_a_document(url):
            raise
        origin = origin_of(url)
        advice = f"Give a document's own URL, such as {origin}/.well-known/agents.json or {origin}/AGENT/agent.json."
        raise FetchFailed(f"{error.detail} {advice}", **error.extensions) from None


async def _check_url(
    resolver: Resolver, url: str, headers: dict[str, Any], kind: Kind | None
) -> tuple[_Findings, bool]:
    """With whether it is signed."""
    async with resolver:
        found = _check(await _fetch(resolver, url, headers), "The answer", kind)
        if found.kind in COMPANION_MARKS:
            return found, False
        try:
            return found, (await resolver.documents.read(url, headers)).signed
        except UntrustedDescriptor as error:
            pointer = error.extensions.get("pointer", "/security/signature" if found.kind == "ax" else "")
            found.faults.append(Fault(pointer, error.detail.removeprefix(f"{error.extensions['url']}: ")))
        except FetchFailed:
            if not found.faults:  # otherwise they say why it cannot be read
                raise
        return found, False
