"""The KV cache's lower tiers: host memory, and a folder that workers share."""
