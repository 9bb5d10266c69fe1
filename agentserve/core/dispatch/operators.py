"""Whose scopes count for something that another caller stored, and so who is its operator.

A tenant is given as a string, which is empty for none.
"""

from __future__ import annotations

from collections.abc import Mapping

from agentserve.core.calls import Call
from agentserve.core.definition.catalog import Catalog
from agentserve.core.dispatch.access import Owned
from agentserve.core.dispatch.identity import Identity
from agentserve.core.gate import Gate
from agentserve.core.principals import LOCAL_USER, OPERATE, OPERATE_ALL, Principal


def may_operate(principal: Principal) -> bool:
    """Whether it has an operator's scope, for whatever tenant and from whatever authenticators."""
    return OPERATE in principal.scopes or OPERATE_ALL in principal.scopes


def scopes_in(principal: Principal, tenant: str) -> frozenset[str]:
    """A caller's scopes hold within its own tenant."""
    return principal.scopes if (principal.tenant or "") == tenant else frozenset()


def operates(principal: Principal, tenant: str) -> bool:
    return OPERATE in scopes_in(principal, tenant) or OPERATE_ALL in principal.scopes


def deciding_gate(catalog: Catalog, owned: Owned) -> Gate | None:
    """Whose authenticators give the scopes that count. Once its own is gone, there must be no doubt."""
    if owned.gate is not None:
        return owned.gate
    guarded = [gate for gate in catalog.gates if gate.authenticators] or catalog.gates
    return guarded[0] if len(guarded) == 1 else None


def vouched(catalog: Catalog, owned: Owned, known: Mapping[Gate, Principal]) -> Principal | None:
    """The caller, as `OwnData` found it, with the scopes that count for this."""
    deciding = deciding_gate(catalog, owned)
    for gate, principal in known.items():
        if principal is LOCAL_USER or (deciding and gate.authenticators == deciding.authenticators):
            return principal
    return None


def operator_of(
    catalog: Catalog, owned: Owned, tenant: str, known: Mapping[Gate, Principal]
) -> Principal | None:
    """The caller, as `OwnData` found it, if it is an operator of this."""
    principal = vouched(catalog, owned, known)
    return principal if principal is not None and operates(principal, tenant) else None


async def admit_operator(call: Call, catalog: Catalog, owned: Owned, tenant: str) -> bool:
    """For a caller who is not the owner. If it is an operator, the call is marked as one's, for the audit."""
    operator = operator_of(catalog, owned, tenant, await Identity(call).among(catalog.gates))
    if operator is not None:
        call.principal, call.role = operator, "operator"
    return operator is not None
