"""Settings of the processes, the port and who may use it."""

from dataclasses import dataclass
from typing import Literal

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class ServerSettings:
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(
        30000, "The port to listen on; 0 picks a free one.", minimum=0, maximum=65535
    )
    tokenizer_worker_num: int | None = setting(
        None,
        "Gateway processes on the port. Default: one for every three cores, up to 8 for each "
        "worker; one when the workers run on this machine's CPU.",
        aliases=("--api-server-count",),
        minimum=1,
        maximum=256,
    )
    dp_size: int = setting(
        1,
        "Workers, each with its own copy of the model.",
        aliases=("--data-parallel-size", "--dp"),
        minimum=1,
        maximum=1024,
    )
    base_gpu_id: int = setting(0, "The first of the visible GPUs to use.", minimum=0)
    cpu_threads: int | None = setting(
        None,
        "Threads of each rank. Default: `OMP_NUM_THREADS`, or the cores divided among the ranks.",
        minimum=1,
    )
    api_key: tuple[str, ...] = setting(
        (),
        "Keys that clients must send. Each key is one tenant. Default: `VLLM_API_KEY`.",
        secret=True,
    )
    admin_api_key: str | None = setting(
        None,
        "The key of the admin routes. Without one they answer loopback clients only.",
        secret=True,
    )
    ssl_certfile: str | None = setting(None, "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = setting(None, "Its private key, unless the same file holds it.")
    ssl_keyfile_password: str | None = setting(None, "The private key's password.", secret=True)
    ssl_ca_certs: str | None = setting(
        None, "Admit only clients with a certificate from an authority in this PEM file."
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "Origins whose pages may call the API (CORS), or `*` for all."
    )
    allow_credentials: bool = setting(
        False, "Let those pages' requests carry the browser's cookies and client certificates."
    )
    root_path: str = setting(
        "",
        "The path under which a proxy serves this server. Routes answer with it and without it.",
        aliases=("--fastapi-root-path",),
    )
    keep_alive_timeout: int = setting(
        620,
        "Seconds that an idle connection stays open. Keep it above your proxy's own limit.",
        aliases=("--timeout-keep-alive",),
        minimum=1,
    )
    drain_timeout: float = setting(
        25.0, "Seconds that running requests get to finish after SIGTERM.", minimum=0
    )
    watchdog_timeout: float = setting(
        60.0, "Seconds that a process's loop may stand still before it is replaced.", minimum=2
    )
    startup_timeout: float = setting(
        1800.0, "Seconds that a process may take to load, downloads not counted.", minimum=1
    )
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "The least severe messages to log."
    )
    log_format: Literal["text", "json"] = setting("text", "`json` writes one object a line.")
    log_requests: bool = setting(
        False,
        "Log each request's id, route, status, duration, model, token counts and error. Never its "
        "text.",
        aliases=("--enable-log-requests",),
    )
    disable_log_stats: bool = setting(
        False,
        "Omit the line on throughput, queue and cache that a busy server logs every 10 s.",
    )
    metrics_names: Literal["trunkline", "vllm", "sglang"] = setting(
        "trunkline", "Have `/metrics` report under that server's names too."
    )
    public_metrics: bool = setting(False, "Serve `/metrics` without a key, as vLLM and SGLang do.")
    otlp_traces_endpoint: str | None = setting(
        None, "Send OpenTelemetry spans to this OTLP/HTTP collector. Needs the `otel` extra."
    )
    ray_address: str | None = setting(
        None,
        "Place the processes on this Ray cluster (`HOST:PORT` or `auto`). Needs the `ray` extra.",
    )
    ray_gateway_nodes: int = setting(
        1, "Ray nodes that run gateways, starting with this machine.", minimum=1
    )

    @property
    def path_prefix(self) -> str:
        """`root_path` with one slash before each part, and none after."""
        return "".join(f"/{part}" for part in self.root_path.split("/") if part)
