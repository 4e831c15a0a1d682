"""LoRA adapters on a worker: read from their folders, kept in slots, applied by token."""
