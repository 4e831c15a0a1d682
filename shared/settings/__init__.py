"""Every setting, declared once, in groups."""

from dataclasses import dataclass, field, replace

from trunkline.shared.settings.api import ApiSettings
from trunkline.shared.settings.checkpoint import CheckpointSettings
from trunkline.shared.settings.disaggregation import DisaggregationSettings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.kv_offload import KVOffloadSettings
from trunkline.shared.settings.limits import LimitSettings
from trunkline.shared.settings.lora import LoraSettings
from trunkline.shared.settings.media import MediaSettings
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.settings.nodes import NodeSettings
from trunkline.shared.settings.pool import PoolSettings
from trunkline.shared.settings.pooling import PoolingSettings
from trunkline.shared.settings.server import ServerSettings
from trunkline.shared.settings.speculation import SpeculationSettings
from trunkline.shared.settings.store import StoreSettings
from trunkline.shared.settings.structure import StructureSettings
from trunkline.shared.settings.tools import ToolSettings


@dataclass(frozen=True)
class Settings:
    model: ModelSettings = field(default_factory=ModelSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    server: ServerSettings = field(default_factory=ServerSettings)
    nodes: NodeSettings = field(default_factory=NodeSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    pooling: PoolingSettings = field(default_factory=PoolingSettings)
    speculation: SpeculationSettings = field(default_factory=SpeculationSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    kv_offload: KVOffloadSettings = field(default_factory=KVOffloadSettings)
    disaggregation: DisaggregationSettings = field(default_factory=DisaggregationSettings)
    api: ApiSettings = field(default_factory=ApiSettings)
    media: MediaSettings = field(default_factory=MediaSettings)
    limits: LimitSettings = field(default_factory=LimitSettings)
    structure: StructureSettings = field(default_factory=StructureSettings)
    tools: ToolSettings = field(default_factory=ToolSettings)
    pool: PoolSettings = field(default_factory=PoolSettings)
    store: StoreSettings = field(default_factory=StoreSettings)

    @property
    def node_ranks(self) -> int:
        """How many of a worker's ranks run on each of its machines."""
        return max(self.model.ranks // self.nodes.nnodes, 1)

    def of_attention_group(self) -> "Settings":
        """As if each group were a worker."""
        server = replace(self.server, dp_size=self.server.dp_size * self.model.dp_attention_size)
        return replace(self, model=self.model.of_attention_group(), server=server)
