"""`tiktoken.model` and `tekken.json`, against the rule by which their own libraries encode."""

import base64
import json
import random

import pytest
import regex

from trunkline.gateway.prompt.files import read_model_files
from trunkline.shared.checkpoint import resolve
from trunkline.shared.child import StartupError

WORDS = [
    "the",
    " the",
    "The",
    "HTTP",
    "Server",
    "'s",
    "'LL",
    "2024",
    "5",
    "你好",
    "世界",
    "かな",
    "é",
]
WORDS += [" ", "  ", "\n", "\r\n", "\t", "?!", " (", "/", "\u0301", "😀", "\x00", "\xad"]
PATTERN = r"\p{N}| ?\p{L}+|\s+|[^\s\p{L}\p{N}]+"


def texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(WORDS, k=rng.randint(1, 8))) for _ in range(count)]


def ranked():
    """All bytes, then stretches of texts in a seeded order: many are split in several ways."""
    rng, data = random.Random(0), "".join(texts(60, 1)).encode()
    starts = rng.choices(range(len(data) - 6), k=3000)
    longer = dict.fromkeys(data[at : at + rng.randint(2, 6)] for at in starts)
    return [*(bytes([byte]) for byte in range(256)), *longer]


def by_rank(pieces, ranks):
    ids = []
    for piece in map(str.encode, pieces):
        parts = [piece] if piece in ranks else [bytes([byte]) for byte in piece]
        while pairs := [
            (ranks[parts[at] + parts[at + 1]], at)
            for at in range(len(parts) - 1)
            if parts[at] + parts[at + 1] in ranks
        ]:
            at = min(pairs)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        ids += map(ranks.get, parts)
    return ids


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    return folder


def converted(folder):
    return read_model_files(resolve(str(folder), None, weights=False))


def write_tiktoken(folder, tokens, **changes):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {len(tokens) + 1: {"content": "[EOS]", "special": True}}
    added[len(tokens) + 11] = {"content": "<think>", "special": False}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    config |= {"auto_map": {"AutoTokenizer": ["own.TikTokenTokenizer", None]}, "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | changes))
    (folder / "own.py").write_text("raise SystemExit('the model ran its code')")


def write_tekken(folder, tokens, specials=None, pattern=PATTERN):
    config = dict(pattern=pattern, default_vocab_size=len(tokens), default_num_special_tokens=30)
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    listed = specials and [{"rank": rank, "token_str": each} for rank, each in enumerate(specials)]
    tekken = {"config": config, "vocab": vocab, "special_tokens": listed}
    (folder / "tekken.json").write_text(json.dumps(tekken))


def test_kimi_s_ranks_are_split_and_numbered_as_its_class_does(folder):
    write_tiktoken(folder, tokens := ranked())
    files, ranks = converted(folder), {token: rank for rank, token in enumerate(tokens)}
    pieces = ["The", "你好世界", "かなHTTPServer's", " the", "Server'LL", "202", "45", "?!\n"]
    pieces += [" ", " é\u0301", " \r\n", "\tthe"]
    assert files.tokenizer.encode("".join(pieces)).ids == by_rank(pieces, ranks)
    split = files.tokenizer.pre_tokenizer.pre_tokenize_str("".join(pieces))
    assert [end - start for _, (start, end) in split] == list(map(len, pieces))

    ids = files.tokenizer.encode("<think>a[EOS]").ids
    assert ids == [len(tokens) + 11, ranks[b"a"], *files.eos_ids] and ids[2] == len(tokens) + 1
    assert files.tokenizer.decode(ids) == "<think>a"
    assert files.tokenizer.get_vocab_size() == len(tokens) + 256


@pytest.mark.parametrize(
    ("specials", "call"), [(None, 9), (["<unk>", "<s>", "</s>", "[TOOL_CALLS]"], 3)]
)
def test_tekken_s_ranks_follow_its_special_tokens_up_to_its_size(folder, specials, call):
    write_tekken(folder, tokens := ranked(), specials)
    files, ids = converted(folder), {token: 30 + rank for rank, token in enumerate(tokens[:-30])}
    for text in texts(200, 2):
        expected = by_rank(regex.findall(PATTERN, text), ids)
        assert files.tokenizer.encode(text).ids == [1, *expected]
        assert files.tokenizer.decode(expected) == text
    assert files.tokenizer.encode("[TOOL_CALLS]<SPECIAL_29>").ids == [1, call, 29]
    assert files.eos_ids == (2,) and files.named_tokens["bos_token"] == "<s>"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda at: write_tiktoken(at, ranked(), tokenizer_class="Other"), "class, Other, says"),
        (lambda at: write_tiktoken(at, ranked()[1:]), "some bytes have no token"),
        (lambda at: write_tiktoken(at, [*ranked(), b"[EOS]"]), "one text or one number"),
        (lambda at: (at / "tiktoken.model").write_text("YQ== 0"), "tokenizer_config.json"),
        (lambda at: write_tekken(at, ranked(), pattern="("), "pattern cannot be read"),
        (lambda at: write_tekken(at, ranked(), ["<unk>"]), "no token <s>"),
        (lambda at: (at / "tekken.json").write_text("{}"), "missing required field `config`"),
    ],
)
def test_ranks_that_cannot_be_converted_are_refused(folder, write, message):
    write(folder)
    with pytest.raises(StartupError, match=f"cannot be converted.*{message}"):
        converted(folder)
