"""Sparse attention: an indexer scores a token's whole context, and the token sees only the best."""

SCORE_BYTES = 256 << 20  # of a GPU, for each network. A step takes as many passes as this needs
