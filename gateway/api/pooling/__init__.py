"""The routes that embed, rerank and classify."""
