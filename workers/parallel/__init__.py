"""The ranks of a worker, and the share of the model that each holds."""
