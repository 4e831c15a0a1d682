"""What all routes share: reading a body, the common fields, replying, and errors."""
