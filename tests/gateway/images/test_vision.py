"""A server that takes no images says why, and lets an agent whose tool returned one go on."""

import pytest

from trunkline.gateway.api.messages.request import read_request
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import UNREADABLE, Caller

IMAGE = {"type": "image", "source": {"type": "base64", "data": "not even an image"}}


def request(*messages):
    return read_request({"messages": list(messages)}, Caller("test"))[1]


@pytest.mark.parametrize(
    ("settings", "workers_see", "cause"),
    [
        ({"language_model_only": True}, True, "--language-model-only"),
        ({"limit_mm_per_prompt": {"image": {"count": 0}}}, True, "a limit of 0 images"),
        ({}, False, "workers have loaded no vision tower"),
    ],
)
def test_an_image_is_refused_unless_a_tool_returned_it(gateway, settings, workers_see, cause):
    vision = gateway(**settings).vision
    with pytest.raises(ApiError, match=rf"`messages\[0\].content\[0\]` is an image.*{cause}"):
        vision.open(request({"role": "user", "content": [IMAGE]}), workers_see)

    use = {"type": "tool_use", "id": "a", "name": "look"}
    blocks = [{"type": "text", "text": "See:"}, IMAGE]
    result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
    asked = request({"role": "assistant", "content": [use]}, {"role": "user", "content": [result]})
    plain, images = vision.open(asked, workers_see)
    assert (plain.images, images) == ((), None)
    assert plain.prompts[0].messages[-1].content == f"See:\n{UNREADABLE}"
