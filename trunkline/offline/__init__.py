"""`trunkline.LLM`: vLLM's offline interface, on a `Server` and its routes."""
