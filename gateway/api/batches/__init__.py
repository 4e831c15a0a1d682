"""OpenAI's Files and Batch APIs, on the store."""
