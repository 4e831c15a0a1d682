"""Tool calls: each format is declared once, and its grammar and its parser follow from that."""
