"""A draft model or a head as a worker would build it, without its weights."""

from dataclasses import dataclass, replace
from functools import partial

from trunkline.doctor.model import ListedModel, Parse
from trunkline.shared.draft_folder import of_draft
from trunkline.shared.settings import Settings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.features.speculation.build import DraftNetwork, draft_settings, fit_draft
from trunkline.workers.features.speculation.prediction import PredictionNetwork
from trunkline.workers.models.heads import allocate_head, head_config
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.models.loader import ModelConfig
from trunkline.workers.parallel.group import Group


@dataclass(frozen=True)
class ListedDraft:
    listed: ListedModel
    is_head: bool

    @classmethod
    def read(cls, settings: Settings, *, headers: bool = True) -> "ListedDraft | None":
        """None if no other checkpoint drafts. Raises StartupError."""
        speculation, cache = settings.speculation, settings.checkpoint.download_dir
        if not (name := speculation.speculative_draft_model_path):
            return None
        own = replace(draft_settings(settings.model), model_path=name, revision=None)
        parse: Parse = ModelConfig.parse
        if speculation.has_head:
            parse = partial(head_config, eagle3=speculation.speculative_algorithm == "EAGLE3")
        with of_draft():
            listed = ListedModel.read(own, cache, None, headers=headers, parse=parse)
        return cls(listed, speculation.has_head)

    def allocate(
        self,
        served: ModelSettings,
        model: LanguageModel,
        group: Group,
        capability: tuple[int, int] | None,
    ) -> tuple[DraftNetwork, int]:
        """With the bytes of its weights. Raises StartupError as loading does."""
        settings = draft_settings(served)
        if not self.is_head:
            with of_draft():
                draft = self.listed.allocate(settings, group, capability)
            return fit_draft(draft.model, model), draft.parameters.nbytes
        with of_draft():
            source, weights = self.listed.allocator(settings, capability, model.dtype)
            head = allocate_head(self.listed.config, model, weights, group)
            weights.parameters.used(source, source.stored.tensors)
        return PredictionNetwork(head, model.dtype), weights.parameters.nbytes
