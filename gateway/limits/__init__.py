"""What each API key may take of a gateway: memory, threads, and its rates."""
