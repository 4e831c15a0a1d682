"""Histograms' upper bounds: ours, and those of the servers whose names `/metrics` can take.

Gateways count in the union, so that each name reports exactly the `le` labels that its users'
alerts select.
"""


def _bounds(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split()))


SECONDS = _bounds(
    ".001 .002 .003 .005 .0075 .01 .015 .02 .03 .05 .075 .1 .15 .25 .5 .75 1 1.5 2.5 5 10 20 40 80 "
    "160 320 640"
)
TOKENS = tuple(float(digit * 10**power) for power in range(7) for digit in (1, 2, 5))  # vLLM's too

VLLM_FIRST_TOKEN = _bounds(
    ".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 10 20 40 80 160 640 2560"
)
VLLM_TOKEN_GAP = _bounds(".01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5 5 7.5 10 20 40 80")
VLLM_REQUEST = _bounds(".3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680")

SGLANG_FIRST_TOKEN = _bounds(".1 .2 .4 .6 .8 1 2 4 6 8 10 20 40 60 80 100 200 400")
SGLANG_TOKEN_GAP = _bounds(
    ".002 .004 .006 .008 .01 .015 .02 .025 .03 .035 .04 .06 .08 .1 .2 .4 .6 .8 1 2 4 6 8"
)
SGLANG_REQUEST = SGLANG_FIRST_TOKEN + _bounds("600 1200 1800 2400")
SGLANG_TOKENS = _bounds(
    "100 300 500 700 1e3 1500 2e3 3e3 4e3 5e3 6e3 7e3 8e3 9e3 1e4 12e3 15e3 2e4 22e3 25e3 3e4 35e3 "
    "4e4 66e3 99e3 132e3 3e5 6e5 9e5 11e5"
)

_PEERS_SECONDS = (
    *(VLLM_FIRST_TOKEN + VLLM_TOKEN_GAP + VLLM_REQUEST),
    *(SGLANG_TOKEN_GAP + SGLANG_REQUEST),
)
ALL_SECONDS = tuple(sorted({*SECONDS, *_PEERS_SECONDS}))
ALL_TOKENS = tuple(sorted({*TOKENS, *SGLANG_TOKENS}))
