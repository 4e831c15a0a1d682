"""Makes a `tokenizer.json` of a list of ranked byte strings: `tiktoken.model` or `tekken.json`.

Their own libraries merge the two neighbours whose union has the lowest rank. That is byte-level
BPE with every way to split each token as a merge, in the order of the tokens.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

# `tiktoken.model` has neither a pattern nor special tokens. These are of Moonshot's class.
_KIMI_CLASS, _KIMI_RESERVED = "TikTokenTokenizer", 256
_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&\P{{Han}}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CLITIC = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PIECES = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
)
# Of a `tekken.json` up to its version 7, which may list none.
_EARLY_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_TEKKEN_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


class _Added(Struct):
    content: str
    special: bool = True


class _TokenizerConfig(Struct):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, _Added] = {}


class _TekkenConfig(Struct):
    pattern: str
    default_vocab_size: int  # with the special tokens. The file lists more
    default_num_special_tokens: int


class _TekkenToken(Struct):
    rank: int
    token_bytes: bytes


class _TekkenSpecial(Struct):
    rank: int
    token_str: str


class _Tekken(Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


def convert_ranks(file: Path, target: Path) -> None:
    """Writes into the folder `target`. Raises ValueError or OSError."""
    if file.name == "tekken.json":
        tokenizer = _from_tekken(file)
        if not file.with_name("tokenizer_config.json").exists():  # templates use these names
            (target / "tokenizer_config.json").write_text(json.dumps(_TEKKEN_NAMES))
    else:
        tokenizer = _from_tiktoken(file)
    (target / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")


def _from_tiktoken(file: Path) -> Tokenizer:
    described = file.with_name("tokenizer_config.json").read_bytes()
    config = msgspec.json.decode(described, type=_TokenizerConfig)
    if config.tokenizer_class != _KIMI_CLASS:
        raise ValueError(
            f"only the code of its tokenizer_class, {config.tokenizer_class}, says how it splits "
            f"text, and the one that is known here is Kimi's {_KIMI_CLASS}"
        )
    lines = (line.split() for line in file.read_bytes().splitlines() if line)
    ids = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    reserved = range(len(ids), len(ids) + _KIMI_RESERVED)
    added = {id_: _Added(f"<|reserved_token_{id_}|>") for id_ in reserved}
    return _byte_pairs(ids, added | config.added_tokens_decoder, "|".join(_KIMI_PIECES))


def _from_tekken(file: Path) -> Tokenizer:
    tekken = msgspec.json.decode(file.read_bytes(), type=_Tekken)
    first, size = tekken.config.default_num_special_tokens, tekken.config.default_vocab_size
    ids = {each.token_bytes: first + each.rank for each in tekken.vocab[: size - first]}
    listed = {each.rank: each.token_str for each in tekken.special_tokens or ()}
    names = listed or dict(enumerate(_EARLY_TEKKEN_SPECIALS))
    added = {id_: _Added(names.get(id_, f"<SPECIAL_{id_}>")) for id_ in range(first)}
    tokenizer, start = _byte_pairs(ids, added, tekken.config.pattern), _TEKKEN_NAMES["bos_token"]
    if (start_id := tokenizer.token_to_id(start)) is None:
        raise ValueError(f"it has no token {start}")
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, start_id)]
    )
    return tokenizer


def _byte_pairs(ids: Mapping[bytes, int], added: Mapping[int, _Added], pattern: str) -> Tokenizer:
    if any(bytes([byte]) not in ids for byte in range(256)):
        raise ValueError("some bytes have no token")
    alphabet = _alphabet()
    vocabulary = {token.decode("latin-1").translate(alphabet): id_ for token, id_ in ids.items()}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    vocabulary |= {token.content: id_ for id_, token in added.items()}
    if not len(ids) + len(added) == len(vocabulary) == len(set(vocabulary.values())):
        raise ValueError("two of its tokens have one text or one number")
    try:
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"its pattern cannot be read ({error})") from None
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(each.content, special=each.special, normalized=False)
            for each in added.values()
        ]
    )
    return tokenizer


def _alphabet() -> Sequence[str]:
    """The character for each byte in byte-level BPE: its own if that is visible, or a spare."""
    visible = set(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(each for each in visible if ord(each) > 255))
    return [chr(byte) if chr(byte) in visible else next(spare) for byte in range(256)]
