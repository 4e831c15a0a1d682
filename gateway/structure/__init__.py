"""What shape an answer has: schemas, tool calls and reasoning, as grammars and as parsers."""
