"""One plain file per model family."""
