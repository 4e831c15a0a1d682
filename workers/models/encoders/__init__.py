"""Text models that see both ways and keep no cache."""
