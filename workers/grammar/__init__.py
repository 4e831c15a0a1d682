"""Compiling grammars and filling their token masks."""
