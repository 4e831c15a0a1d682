"""Texts in, vectors out: the way of a request to a model that embeds, reranks or classifies."""
