"""The means to write a grammar in llguidance's Lark: rules, terminals and regular expressions."""
