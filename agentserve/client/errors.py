"""Why a URI did not lead to an agent. Each is raised before anything is sent to a skill."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

from agentserve.core.problems import Problem


class ResolveStep(NamedTuple):
    """One thing that the resolver did."""

    action: str  # such as registry, did, descriptor, signature, endpoint
    target: str
    outcome: str


class ResolutionError(Problem):
    """A URI did not lead to an agent."""

    STATUS: ClassVar[int] = 502
    CODE: ClassVar[str] = "resolution-failed"

    def __init__(self, detail: str, **members: Any) -> None:
        super().__init__(self.STATUS, detail, code=self.CODE, **members)
        self.steps: tuple[ResolveStep, ...] = ()
        """What the resolver had done by then."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.detail,), self.__dict__


class HostNotFound(ResolutionError):
    """A host name has no address."""

    CODE = "host-not-found"


class RegistryNotFound(ResolutionError):
    """The authority answers, but publishes no `/.well-known/agents.json`."""

    STATUS, CODE = 404, "registry-not-found"


class AgentNotFound(ResolutionError):
    """The registry, the DID document or this machine has no agent of that name."""

    STATUS, CODE = 404, "agent-not-found"


class FetchFailed(ResolutionError):
    """A descriptor, or a document on the way to it, cannot be fetched or read.

    Its `reason` member is connection, certificate, protocol, timeout, status, size or content.
    """

    CODE = "fetch-failed"


class AddressRefused(ResolutionError):
    """An address, a scheme or a redirect is one that the guard does not allow."""

    STATUS, CODE = 403, "address-refused"


class InvalidUri(ResolutionError, ValueError):
    """The text is not an agent URI."""

    STATUS, CODE = 400, "invalid-uri"


class NoTransport(ResolutionError):
    """The agent offers no endpoint on the binding asked for, or none that this client speaks."""

    CODE = "no-transport"


class UntrustedDescriptor(ResolutionError):
    """The descriptor's signature is wrong, or is missing where one is required."""

    CODE = "untrusted-descriptor"


class ConsentRefused(ResolutionError):
    """The user has not allowed this origin to call the local agent."""

    STATUS, CODE = 403, "consent-refused"


class DependencyError(ResolutionError):
    """The `depends` graph has a cycle, is too deep, or asks for a version that is not served."""

    STATUS, CODE = 409, "dependency-error"
