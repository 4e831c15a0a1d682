"""Speculative decoding: drafters guess a request's next tokens, and one step checks them all."""
