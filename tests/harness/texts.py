"""Tokenizers of each kind, and text that is awkward for them."""

import functools

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from trunkline.gateway.prompt.files import read_model_files
from trunkline.shared.checkpoint import resolve

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-4.0-350m",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
FRAGMENTS = [
    *(
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "\u00a0",
        "\u3000",
        "\x1c",
        "\x85",
        "\x00",
        "\u0301",
        "\ufffd",
    ),
    *("the", " the", "The", "'s", "'", "ll", "12", "3456", ".", "!?", "<", "<|", "|>", ">", "/"),
    *("é", "e", "日本語", "🙂", "👩‍👩‍👧", "<think>", "</tool_call>"),
]


def seeded(examples):
    checks = list(HealthCheck)
    return settings(
        max_examples=examples, derandomize=True, deadline=None, suppress_health_check=checks
    )


def awkward_text(extra=()):
    piece = st.sampled_from([*FRAGMENTS, *extra]) | st.characters(codec="utf-8")
    return st.lists(piece, max_size=24).map("".join)


@functools.cache
def model_folder(name):
    return resolve(MODELS[name], None, weights=False)


@functools.cache
def model_files(name):
    return read_model_files(model_folder(name))


def sentencepiece_tokenizer():
    """Built as Mistral's is: a space before the first word only, byte fallback and a BOS."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("l", "l")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thel.é"]
    tokens += ["".join(pair) for pair in merges]
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "[INST]"])
    tokenizer.add_special_tokens([AddedToken("[/INST]", rstrip=True, special=True)])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def tokenizer_named(name):
    return sentencepiece_tokenizer() if name == "sentencepiece" else model_files(name).tokenizer
