"""From token ids to events: detokenizing, stop strings and parsers."""
