"""Images: their pixels from the gateways, the vision tower, and its outputs in a step."""
