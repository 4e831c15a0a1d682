"""Which LoRA adapters the gateways serve."""
