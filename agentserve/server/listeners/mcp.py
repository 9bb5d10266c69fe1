"""The agents as MCP tools."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from agentserve.core.definition.catalog import CompiledAgent
from agentserve.core.problems import MissingExtra
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.descriptor import MEDIA_TYPE, path_of

if TYPE_CHECKING:
    from agentserve.bridges.mcp.bridge import McpBridge
    from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    if not runtime.settings.mcp:
        return
    expose_document(runtime, "agent.json", "describe", "The agent's skills and addresses.", MEDIA_TYPE)
    from agentserve.bridges.framing import mount
    from agentserve.bridges.mcp.wire.http import StreamableHttp

    mount(runtime.http, "/mcp", StreamableHttp(bridge_of(runtime), runtime.settings.mcp_close_cancels_tasks))
    runtime.publisher.amendments.append(_announce)
    runtime.publications.protocols["mcp"] = _url
    runtime.notes.append("MCP is at /mcp for all agents, and at /mcp/{agent} for one.")


def expose_document(
    runtime: Runtime, name: str, op: str, description: str, media_type: str = "application/json"
) -> None:
    """Offer each agent's document as a resource, if MCP is on. Any feature's `install` may call this.

    `op` is the dispatcher's operation that returns the document for `call.agent`.
    """
    if runtime.settings.mcp:
        from agentserve.bridges.mcp.documents import DocumentResource

        bridge_of(runtime).documents.append(DocumentResource(name, op, description, media_type))


def bridge_of(runtime: Runtime) -> McpBridge:
    require_sdk()
    from agentserve.bridges.mcp.bridge import McpBridge
    from agentserve.bridges.mcp.wire.worker_channel import WorkerChannel

    bridge, settings = runtime.services.get("mcp"), runtime.settings
    if not isinstance(bridge, McpBridge):
        channel = WorkerChannel()
        if (shared := runtime.shared) is not None:
            paths = [f"{shared.folder}/mcp-{index}.sock" for index in range(settings.workers)]
            channel = WorkerChannel(paths.pop(shared.index), paths)
        bridge = McpBridge(
            runtime.dispatcher, channel, settings.mcp_max_waiting, settings.mcp_question_timeout
        )
        runtime.services["mcp"] = bridge
    return bridge


def require_sdk() -> None:
    try:
        from mcp.server.runner import modern_error_data, serve_one  # noqa: F401 - an older SDK lacks these
    except ImportError as error:
        raise MissingExtra("MCP", "mcp", error) from None


def _announce(document: dict[str, Any], agent: CompiledAgent, addresses: Addresses) -> None:
    document["interactionModel"] = list(dict.fromkeys([*document.get("interactionModel", ()), "mcp"]))
    if url := _url(agent, addresses):
        document["x-mcp-url"] = url


def _url(agent: CompiledAgent, addresses: Addresses) -> str | None:
    return addresses.http and f"{addresses.http}/mcp{path_of(agent)}"
