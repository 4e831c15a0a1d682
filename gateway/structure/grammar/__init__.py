"""The means to write a grammar: rules, automata and regular expressions."""
