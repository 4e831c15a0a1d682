"""Settings of tool calls, reasoning and grammars."""

from dataclasses import dataclass

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class StructureSettings:
    tool_call_parser: str | None = setting(
        None,
        "The model's format for tool calls, such as hermes, glm47 or kimi_k2, by SGLang's or "
        "vLLM's name. Default: from the chat template.",
    )
    reasoning_parser: str | None = setting(
        None,
        "The tags around the model's reasoning: none, or a name such as think, gemma4 or "
        "granite. Default: from the chat template.",
    )
    constrained_json_disable_any_whitespace: bool = setting(False, "Keep JSON answers on one line.")
    grammar_timeout: float = setting(
        10.0, "Seconds that a grammar may take to compile.", minimum=0.1, maximum=600
    )
    grammar_cache_mb: int = setting(256, "Memory for a worker's compiled grammars.", minimum=0)
