"""`python -m trunkline`."""

import sys
from pathlib import Path

# `-m` puts the current folder first, where a user's own `shared/` or `workers/` would shadow ours.
if not sys.flags.safe_path and Path(sys.path[0]).resolve() != Path(__file__).resolve().parents[1]:
    del sys.path[0]

from trunkline.cli import main

main()
