"""Around the API: listening, keys, request ids, metrics and traces."""
