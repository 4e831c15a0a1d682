"""Harmony, the format of gpt-oss, in which an answer is several messages on named channels."""
