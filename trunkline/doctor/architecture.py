"""Whether there is code for a model's architecture and quantization.

`serve` runs this as a program before it downloads weights, since it must not import torch itself.
"""

import gc
import sys
from dataclasses import replace

if __name__ == "__main__":
    gc.disable()  # collecting would only walk torch's modules, during the imports and at exit

import msgspec

from trunkline.doctor.draft import ListedDraft
from trunkline.doctor.finding import Finding
from trunkline.doctor.model import ListedModel, UnlistedError, last_rank
from trunkline.doctor.pooling import ListedPooling
from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.supervision.model_folder import REFUSED
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.stages import Stage


def check_architecture(settings: Settings) -> tuple[Finding, ListedModel | None]:
    """On one rank and at the model's own length: the flags are judged apart."""
    files = settings.checkpoint
    plain = replace(settings.model.on_ranks(1), context_length=None)
    try:
        model = ListedModel.read(plain, files.download_dir, files.json_model_override_args)
        model.allocate(plain, Group.single(), None)
    except StartupError as error:
        return Finding("FAILED", "architecture", str(error)), None
    fact, declared = model.config.architecture, model.config.quantization
    if model.config.stored_as:
        scheme = declared.get("quant_algo") or declared.get("format")
        fact += f", in {declared['quant_method']}" + (f" ({scheme})" if scheme else "")
    tower = model.config.tower if settings.media.max_images else None
    obstacle = tower.obstacle(model.config.source(model.stored, plain)) if tower else None
    advice = f"It takes only text. {obstacle}" if obstacle else ""
    return Finding("ok", "architecture", fact, advice), model


def _judge(settings: Settings) -> None:
    files, predicts = settings.checkpoint, settings.speculation.speculative_algorithm == "NEXTN"
    try:
        if pooling := ListedPooling.read(settings.of_attention_group()):
            pooling.allocate(None, headers=False)
            return
        model = ListedModel.read(
            settings.model, files.download_dir, files.json_model_override_args, headers=False
        )
        group, stage = last_rank(settings.model), Stage(0, settings.model.pp_size)
        own = settings.model.of_attention_group()
        loaded = model.allocate(own, group, None, predicts=predicts, stage=stage)
        if draft := ListedDraft.read(settings, headers=False):
            draft.allocate(own, loaded.model, group.with_own_experts(), None)
    except UnlistedError:  # the weights themselves will tell
        return
    except StartupError as error:
        print(error)
        sys.exit(REFUSED)


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    _judge(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Settings))
