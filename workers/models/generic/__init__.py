"""Decoders that have no file of ours, run by transformers' own modelling code."""

import os

# Else transformers fetches and runs kernels from the Hub as it builds some models.
os.environ["USE_HUB_KERNELS"] = "NO"
