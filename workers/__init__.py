"""The tensor tier: tokens to tokens."""
