"""JSON Schema: reading it, checking a value against it, and writing it as a grammar."""
