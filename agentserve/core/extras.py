"""The optional extras, and what to tell someone who lacks one."""

from __future__ import annotations

import shlex

from agentserve.core.problems import SetupError

# As in pyproject.toml. The libraries are named because `agentserve` on PyPI is someone else's package.
REQUIREMENTS = {
    "redis": ["pydocket>=0.36,<0.37", "redis>=8.2"],
    "mcp": ["mcp>=2.4,<2.5"],
    "a2a": ["a2a-sdk>=1.4,<2"],
    "otel": ["opentelemetry-sdk>=1.46", "opentelemetry-exporter-otlp>=1.46"],
    "registry": ["huggingface-hub>=2.8", "numpy>=2", "onnxruntime>=1.32", "tokenizers>=1.0,<2"],
    "matrix": ["matrix-nio>=0.26,<0.27"],
}


class MissingExtra(SetupError):
    """`cause` is shown too, since the library may be there but too old or broken."""

    def __init__(self, feature: str, extra: str, cause: ImportError) -> None:
        super().__init__(
            f"{feature} needs the {extra} extra ({cause}). Install it with "
            f"`pip install {shlex.join(REQUIREMENTS[extra])}`, "
            f"or with `pip install '.[{extra}]'` in agentserve's source folder."
        )
