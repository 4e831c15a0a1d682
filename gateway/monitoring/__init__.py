"""What a gateway tells its operator: metrics under our names or a peer's, and a periodic line."""
