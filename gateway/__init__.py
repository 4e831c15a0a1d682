"""The text tier: HTTP to tokens and back."""
