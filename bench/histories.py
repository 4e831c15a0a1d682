"""Renders awkward histories with every chat template in a folder, and counts what is lost.

python -m bench.histories FOLDER [--random 300]

transformers is the reference. A history that it renders whole must give the very same text here.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from trunkline.gateway.api.openai.chat import read_request
from trunkline.gateway.errors import ApiError
from trunkline.gateway.prompt.history import render
from trunkline.gateway.prompt.template import ChatTemplate
from trunkline.gateway.request import Caller, Conversation
from trunkline.gateway.structure.calls.formats import HARMONY, HERMES, call_format

Json = dict[str, Any]

# A letter is a message: system, user, assistant, or an empty one. `c` is a call with its result,
# `p` two at once, `t` one with text beside it, `n` one that got no result, and `i` one with a
# system message before its result.
SHAPES = (
    *("u", "su", "suaua", "suc", "supau", "sutau", "sucpt", "s"),
    *("ssu", "sus", "suasu", "uasu", "sucs", "susasus"),
    *("uu", "suuauu", "sucu", "sutucau", "sunu", "uaau", "suacau", "sau", "ueu", "suiau"),
)
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
_WEATHER = {"name": "weather", "description": "The sky", "parameters": _CITY}
_TEXT = re.compile(r"text\d+x")
_ROLES = {"s": "system", "u": "user", "a": "assistant"}


def messages_of(shape: str) -> Iterator[Json]:
    texts = (f"text{k}x" for k in range(10**6))
    for place, letter in enumerate(shape):
        if letter in _ROLES:
            yield {"role": _ROLES[letter], "content": next(texts)}
        elif letter == "e":
            yield {"role": "assistant", "content": ""}
        else:
            ids = [f"call{place:04}{k}" for k in range(2 if letter == "p" else 1)]
            called = ({"name": "weather", "arguments": {"city": next(texts)}} for _ in ids)
            calls = [{"id": id_, "type": "function", "function": next(called)} for id_ in ids]
            content = next(texts) if letter == "t" else ""
            yield {"role": "assistant", "content": content, "tool_calls": calls}
            if letter == "i":
                yield {"role": "system", "content": next(texts)}
            for id_ in ids if letter != "n" else ():
                yield {"role": "tool", "content": next(texts), "tool_call_id": id_}


def random_shapes(count: int) -> list[str]:
    generator = random.Random(0)
    lengths = (generator.randint(1, 9) for _ in range(count))
    return ["".join(generator.choices("ssuuuaacptnei", k=length)) for length in lengths]


def outcomes(source: str, shapes: list[str]) -> Iterator[tuple[str, str]]:
    """Each shape, with and without tools, as `same`, `folded`, `changed`, `lost` or `refused`."""
    template = ChatTemplate({"default": source}, TOKENS)
    form = call_format(None, source, template.sample) or HERMES
    for shape in shapes:
        for tools in (None, [{"type": "function", "function": _WEATHER}]):
            body = {"messages": list(messages_of(shape)), "tools": tools}
            [conversation] = read_request(body, Caller("bench"))[1].prompts
            assert isinstance(conversation, Conversation)
            try:
                ours = render(conversation, template, form)
            except ApiError:
                yield shape, "refused"
                continue
            theirs = _reference(source, body)
            if not _is_whole(ours, body):
                yield shape, "lost"
            elif ours == theirs:
                yield shape, "same"
            else:  # Harmony's turns are never the template's
                yield (
                    shape,
                    "changed" if _is_whole(theirs, body) and form is not HARMONY else "folded",
                )


def _reference(source: str, body: Json) -> str:
    try:
        texts, _ = render_jinja_template(
            [body["messages"]], body["tools"], None, source, add_generation_prompt=True, **TOKENS
        )
    except Exception:  # a template may fail in any way
        return ""
    return str(texts[0])


def _is_whole(text: str, body: Json) -> bool:
    described = not body["tools"] or str(_WEATHER["description"]) in text
    said = set(_TEXT.findall(json.dumps(body)))
    if not (text and described and said == set(_TEXT.findall(text))):
        return False
    return all(  # what was said beside a call comes before its result
        text.find(message["content"]) < text.find(result["content"])
        for message, result in pairwise(body["messages"])
        if "tool_calls" in message and result["role"] == "tool"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds templates as *.jinja")
    parser.add_argument("--random", type=int, default=300, help="seeded shapes besides the fixed")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{arguments.folder} has no *.jinja file")
    shapes = [*SHAPES, *random_shapes(arguments.random)]
    total: Counter[str] = Counter()
    for path in paths:
        results = list(outcomes(path.read_text("utf-8-sig"), shapes))
        counts = Counter(outcome for _, outcome in results)
        total += counts
        faults = sorted(
            {r for r in results if r[1] not in ("same", "folded")}, key=lambda r: len(r[0])
        )
        print(f"{path.stem:45}", dict(sorted(counts.items())), *faults[:4])
    print(f"{len(paths)} templates:", dict(sorted(total.items())))
    sys.exit(bool(total.keys() - {"same", "folded"}))


if __name__ == "__main__":
    main()
