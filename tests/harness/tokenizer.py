"""Small tokenizers: one of single bytes, which needs no download, and real ones cut down."""

import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# It opens the answer's reasoning, and keeps only that which came after the last question.
FORGETFUL_TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n<think>"
    "{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)
COMMONEST = 6000
PUNCTUATION = frozenset(string.punctuation + "ĠĊ")  # with a space and a line feed


def write_byte_tokenizer(folder, template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def abridge_tokenizer(folder):
    """Keep a byte-level BPE's commonest tokens, its added ones, and all of punctuation alone.

    The last are those that straddle the parts of a grammar. Ids past the commonest change.
    """
    path, config_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    spec, config = json.loads(path.read_bytes()), json.loads(config_path.read_bytes())
    model, added = spec["model"], [token["content"] for token in spec["added_tokens"]]
    kept = [t for t, id_ in model["vocab"].items() if id_ < COMMONEST or PUNCTUATION.issuperset(t)]
    ids = {token: id_ for id_, token in enumerate(dict.fromkeys(kept + added))}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [[a, b] for a, b in pairs if a + b in ids and a in ids and b in ids]
    model["vocab"] = ids
    for token in spec["added_tokens"]:
        token["id"] = ids[token["content"]]
    config.pop("added_tokens_decoder", None)  # a second copy of the old ids
    path.write_text(json.dumps(spec))
    config_path.write_text(json.dumps(config))


def read_tokenizer(folder):
    return Tokenizer.from_file(f"{folder}/tokenizer.json")
