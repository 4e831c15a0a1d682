"""Groups of texts in, vectors out: the engine of a model that embeds, reranks or classifies."""
