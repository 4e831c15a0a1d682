"""A stand-in for gpt-oss: Harmony's special tokens on a small vocabulary, and a short template."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

TOKENS = [f"<|{name}|>" for name in ("return", "constrain", "channel", "start", "end", "message")]
TOKENS += ["<|call|>", "<|endoftext|>"]
WORDS = ["analysis", "commentary", "final", "assistant", " to=", "functions.", "json", '{"', '"}']

# It takes the published template's variables, and like that one needs each tool's description.
TEMPLATE = r"""<|start|>system<|message|>Reasoning: {{ reasoning_effort | default("medium") }}
{%- for name in builtin_tools or [] %}{{ "\n## " + name }}{% endfor %}<|end|>
{%- if messages[0].content or tools %}<|start|>developer<|message|>{{ messages[0].content }}
{%- for tool in tools or [] %}
{{- "\n// " + tool.function.description + "\ntype " + tool.function.name }}
{%- endfor %}<|end|>
{%- endif %}
{%- for message in messages[1:] %}<|start|>{{ message.role }}
{{- "<|channel|>final" if message.role == "assistant" }}<|message|>{{ message.content }}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""


def write_tokenizer(folder):
    """Its own end token is neither of Harmony's, which the server must add by itself."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = sorted(splitter.alphabet()) + [splitter.pre_tokenize_str(w)[0][0] for w in WORDS]
    tokenizer = Tokenizer(models.BPE({token: k for k, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer
