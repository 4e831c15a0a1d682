"""Settings of a worker that spans machines."""

import re
from dataclasses import dataclass

from trunkline.shared.settings.declare import setting

_ADDRESS = re.compile(r"(?:tcp://)?(\[[0-9a-f:.]+\]|[a-z0-9_.-]+):([0-9]{1,5})", re.I | re.A)


@dataclass(frozen=True)
class NodeSettings:
    nnodes: int = setting(
        1,
        "[Machines](parallelism.md#across-machines) that divide a worker's ranks. On Ray, the "
        "default is as few as have the GPUs.",
        minimum=1,
        maximum=1024,
    )
    node_rank: int = setting(
        0, "Which of them this is. Node 0 serves, and the others only run ranks.", minimum=0
    )
    dist_init_addr: str | None = setting(
        None,
        "`HOST:PORT` of node 0, where the nodes meet.",
        aliases=("--nccl-init-addr",),
    )
    distributed_executor_backend: str | None = setting(
        None, "With `ray`, ranks that outnumber this machine's GPUs imply `--ray-address auto`."
    )

    @property
    def meeting_point(self) -> tuple[str, int]:
        """Raises ValueError."""
        match = _ADDRESS.fullmatch((self.dist_init_addr or "").strip())
        if not match or int(match[2]) > 65535:
            given = f", not {self.dist_init_addr[:200]!r}" if self.dist_init_addr else ""
            raise ValueError(
                f"--nnodes {self.nnodes} needs --dist-init-addr HOST:PORT, an address of node 0 "
                f"that all nodes reach{given}"
            )
        return match[1].strip("[]"), int(match[2])
