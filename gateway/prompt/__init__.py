"""From messages to token ids: chat templates, tokenizing and grammars for tools."""
