"""The settings as `Server` takes them, for editors and type checkers. A test holds this to the model."""

from collections.abc import Iterable
from os import PathLike
from typing import Literal, TypedDict

_File = str | PathLike[str]


class ServerSettings(TypedDict, total=False):
    host: str
    tls_cert: _File | None
    tls_key: _File | None
    client_ca: _File | None
    no_tls: bool
    public_url: str | None
    public_grpc_url: str | None
    public_mqtt_url: str | None
    port: int
    no_http: bool
    trusted_proxies: str | Iterable[str]
    allow_origins: str | Iterable[str]
    allow_hosts: str | Iterable[str]
    keep_alive: float
    grpc_port: int
    no_grpc: bool
    unix: _File | None
    no_unix: bool
    unix_mode: str
    unix_group: str | None
    mqtt: str | None
    mqtt_ca: _File | None
    mqtt_cert: _File | None
    mqtt_key: _File | None
    mqtt_port: int
    mqtt_reply_prefix: str | None
    device: str | None
    device_label: str | Iterable[str]
    device_retention: float
    state_dir: _File
    workers: int
    grace: float
    loop: Literal["uvloop", "asyncio"]
    store: str | None
    lease: float
    task_attempts: int
    task_concurrency: int
    max_queued_tasks: int
    max_queued_per_caller: int | None
    max_queued_per_tenant: int | None
    max_task_log: int
    max_task_steps: int
    max_task_children: int
    max_task_signals: int
    local_operator: bool
    task_retention: float
    question_timeout: float
    park_after: float
    idempotency_retention: float
    max_schedules_per_caller: int
    min_schedule_interval: float
    conversation_retention: float
    max_conversation: int
    max_conversations_per_caller: int
    max_anonymous_conversations: int
    max_waiting_turns: int
    memory_retention: float
    max_memory_keys: int
    max_memory_value: int
    files: _File | None
    max_file: int
    max_files_per_caller: int
    file_quota: int
    file_retention: float
    file_url_ttl: float
    webhook_origins: str | Iterable[str]
    webhook_secret: str | Iterable[str]
    webhook_attempts: int
    webhook_backoff: float
    webhook_timeout: float
    jwt_issuer: str | None
    jwt_audience: str | Iterable[str]
    jwks: _File | None
    jwt_issuer_tenants: str | Iterable[str]
    jwt_audience_claim: str
    jwt_scope_claims: str | Iterable[str]
    jwt_require_claims: str | Iterable[str]
    jwt_tenant_claim: str
    jwt_single_use: bool
    jwt_require_bound: bool
    api_keys: _File | None
    mtls_auth: bool
    unix_auth: bool
    peer_scopes: str | Iterable[str]
    allow_anonymous: bool
    rate_limit: str | None
    discovery_rate_limit: str | None
    login_rate_limit: str | None
    operation_rate_limit: str | Iterable[str]
    audit: bool
    audit_dir: _File | None
    audit_days: int
    signing_key: str | Iterable[_File]
    no_signing: bool
    ca: _File | None
    allow_networks: str | Iterable[str]
    allow_unix: str | Iterable[str]
    mcp: bool
    mcp_question_timeout: float
    mcp_max_waiting: int
    mcp_close_cancels_tasks: bool
    a2a: bool
    openai: bool
    ag_ui: bool
    vercel: bool
    hide_limits: bool
    no_draft_01: bool
    matrix: str | None
    matrix_token: str | None
    matrix_rooms: str | Iterable[str]
    matrix_senders: str | Iterable[str]
    matrix_chat: str | None
    matrix_ca: _File | None
    register: str | None
    register_token: str | None
    register_ttl: float
    admin_key: str | None
    embedding_model: str | None
    gateway_credentials: _File | None
    list_broker: bool
    crawl_interval: float
    crawl_timeout: float
    drop_after: float
    max_entries: int
    console: bool
    no_metrics: bool
    log_format: Literal["text", "json"]
    log_level: Literal["debug", "info", "warning", "error"]
    log_calls: bool
    max_message: int
    max_memory: int
    max_depth: int
    max_connection_calls: int
    max_calls: int
    max_watchers: int | None
    timeout: float
    stall_timeout: float
    heartbeat: float
    threads: int
    input_queue: int
