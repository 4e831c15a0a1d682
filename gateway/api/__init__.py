"""One module per dialect, each over the same request and events."""
