"""Harmony's markup, from which the prompt, the grammar and the parser are all made.

A message is `<|start|>AUTHOR HEADER<|message|>BODY<|end|>`. A prompt ends after its author, and an
answer's last message ends with a stop token.
"""

from trunkline.gateway.request import Tool

START, END, MESSAGE = "<|start|>", "<|end|>", "<|message|>"
CHANNEL, CONSTRAIN = "<|channel|>", "<|constrain|>"
MARKS = (START, END, MESSAGE, CHANNEL, CONSTRAIN)
CALL = "<|call|>"
STOPS = (CALL, "<|return|>")

ASSISTANT = START + "assistant"
NEXT = END + ASSISTANT  # between two messages of one answer
ANALYSIS, COMMENTARY, FINAL = (CHANNEL + name for name in ("analysis", "commentary", "final"))
TO = " to="  # names a recipient, before or after the channel
CONTENT_TYPES = (f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json", " code", "")

# Its body is bare code, which everything else knows as the arguments {"code": ...}.
PYTHON, CODE = "python", "code"
FUNCTIONS = "functions."


def recipient(tool: Tool) -> str:
    return tool.name if tool.built_in else FUNCTIONS + tool.name
