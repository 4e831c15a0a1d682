from functools import cache

import pytest

from tests.harness.image_cases import Seeing
from tests.harness.vision_checkpoints import tiny_vision_checkpoint


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    def build(family):
        return Seeing(tiny_vision_checkpoint(tmp_path_factory.mktemp(family), family), family)

    return cache(build)
