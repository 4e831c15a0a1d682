"""How a start changes a line that names only a head."""

import logging
from dataclasses import replace
from pathlib import Path

from trunkline.shared.checkpoint import locate
from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.supervision.overrides import read_config

log = logging.getLogger(__name__)


def with_verifier(settings: Settings) -> Settings:
    """vLLM's shortest line names only a head in the speculators format, which names its model."""
    model, api = settings.model, settings.api
    name, cache = model.model_path, settings.checkpoint.download_dir
    # Any other Hub name is spared the request.
    if not (Path(name).expanduser().is_dir() or "speculator" in name.lower()):
        return settings
    try:
        config = read_config(locate(name, model.revision, weights=False, cache=cache), None)
    except StartupError:  # which whoever reads the model next reports
        return settings
    match config:
        case {"speculators_config": {"verifier": {"name_or_path": str(verifier)}}} if verifier:
            log.info("%s is a head for %s, which is served with it", name, verifier)
            drafting = replace(
                settings.speculation,
                speculative_algorithm="EAGLE3",
                speculative_draft_model_path=name,
            )
            return replace(
                settings,
                model=replace(model, model_path=verifier, revision=None),
                api=replace(api, served_model_name=api.served_model_name or name),
                speculation=drafting,
            )
    return settings
