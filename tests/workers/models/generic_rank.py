"""One rank of `test_generic.py`, for which transformers is imported before the ranks fork."""

import trunkline.workers.models.generic.family  # noqa: F401
from tests.workers.parallel.logits_rank import main  # noqa: F401
