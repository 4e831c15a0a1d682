"""What the supervisor hands to a child process."""

from msgspec import Struct

from trunkline.protocol.adapters import Preloaded
from trunkline.shared.settings import Settings

LISTEN_BACKLOG = 16384  # the kernel lowers it to net.core.somaxconn


class GatewayLaunch(Struct, frozen=True):
    settings: Settings
    model_folder: str  # local; holds at least the configs and the tokenizer
    index: int
    worker_endpoints: tuple[str, ...]  # the supervisor's workers, beside `--worker-urls`
    listener: int = -1  # an inherited descriptor of the listening socket
    metrics_folder: str | None = None  # shared by the gateways of this host
    preloaded: Preloaded | None = None  # None: it reads --lora-paths itself

    @property
    def name(self) -> str:
        return f"gateway-{self.index}"


class WorkerLaunch(Struct, frozen=True):
    settings: Settings
    model_folder: str  # local, with the weights
    index: int
    endpoint: str  # where rank 0 binds
    rank: int = 0
    rendezvous: str = ""  # torch.distributed's store, new for each start: file:// or tcp://
    device: str = "cpu"  # or "cuda:N"
    device_sharers: int = 1  # processes that divide this device's memory
    threads: int = 1
    ranks_share_device: bool = False  # NCCL refuses that, so the group uses gloo
    folder: str = ""  # the supervisor's private one, for sockets
    preloaded: Preloaded | None = None  # None: it reads --lora-paths itself
    # Only of a worker that spans machines:
    host: str = ""  # this one's address, as the others reach it
    token: bytes = b""  # by which the ranks of one start know each other
    listener: int = -1  # rank 0's inherited descriptor of the store's socket

    @property
    def name(self) -> str:
        return f"worker-{self.index}" + (f".{self.rank}" if self.rank else "")
