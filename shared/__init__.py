"""What both tiers need: settings, transport, page hashes, metrics and logging."""
