"""Trunkline, an LLM inference server."""
