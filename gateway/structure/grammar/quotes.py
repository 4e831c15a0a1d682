"""The ways to write a string: between quotation marks with escapes, or bare between delimiters."""

import json
import re

from trunkline.gateway.structure.grammar.rules import Rules, literal
from trunkline.gateway.structure.grammar.terminals import Spelling, Terminal, Terminals
from trunkline.gateway.structure.grammar.text import lacking, text_without
from trunkline.gateway.structure.grammar.work import GrammarError

DELIMITER = '<|"|>'  # Gemma's
# Only there does it end a value, which may thus hold it elsewhere.
DELIMITED_ENDS = tuple(DELIMITER + following for following in ",]}")
BARE_KEY = re.compile(r'[^:,<\[\]{}\n "][^:,<\[\]{}\n]*')  # other keys are delimited


class Quotes:
    def __init__(self, rules: Rules, spelling: Spelling, quote: str = '"') -> None:
        self.terminals = Terminals(rules, spelling, quote)
        self.mark = literal(quote)

    def around(self, body: Terminal) -> Terminal:
        return self.terminals.joined(self.mark, body, self.mark)

    def constant(self, text: str, *, key: bool) -> list[str]:
        terminals, quote = self.terminals, self.terminals.quote
        spellings = [quote + terminals.spell(text) + quote]
        if terminals.spelling is Spelling.JSON and not text.isascii():
            spellings.append(json.dumps(text))
        return list(map(literal, spellings))

    def keys(self, body: str) -> Terminal:
        """`body` is spelled for double quotes."""
        rules, quote = self.terminals.rules, self.terminals.quote
        return self.around(body if quote == '"' else lacking(body, [quote], rules))


class Delimiters(Quotes):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules, Spelling.BARE, DELIMITER)

    def around(self, body: Terminal) -> Terminal:
        rules = self.terminals.rules
        if body == self.terminals.of_length():
            return super().around(text_without(DELIMITED_ENDS, rules))
        return super().around(body and lacking(body, DELIMITED_ENDS, rules))

    def constant(self, text: str, *, key: bool) -> list[str]:
        if any(end in text for end in ([DELIMITER] if key else DELIMITED_ENDS)):
            raise GrammarError(f"has the text {text[:40]!r}, which this model cannot write")
        bare = [literal(text)] if key and BARE_KEY.fullmatch(text) else []
        return super().constant(text, key=key) + bare

    def keys(self, body: str) -> Terminal:
        terminals = self.terminals
        delimited = super().around(lacking(body, [DELIMITER], terminals.rules))
        return terminals.any_of(terminals.all_of(body, f"/{BARE_KEY.pattern}/"), delimited)
