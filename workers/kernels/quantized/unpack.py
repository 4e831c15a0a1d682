"""Turns a tile of a quantized weight into numbers, inside a Triton kernel."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def _unpacking(element: str, bfloat: bool) -> str:
    """PTX for two int16 ($4), two biased zero points ($5) and scales ($6) -> four pairs.

    An integer goes into the low bits of a float whose last bit is worth 1. An E2M1 code goes where
    a float's own exponent meets its mantissa, and a power of two then corrects the exponent.
    NVFP4 has no zero points, and $5 is the scale of its first two pairs.
    """
    fma = "fma.rn.bf16x2" if bfloat else "fma.rn.f16x2"
    if element == "uint4":
        factor, bias = (0x3F803F80, 0x43004300) if bfloat else (0x3C003C00, 0x64006400)
        place = f"lop3.b32 a, a, 0x000F000F, {bias}, 0xEA; {fma} a, a, factor, $5;"
    else:
        factor, shift = (0x7E807E80, 6) if bfloat else (0x74007400, 9)
        place = (
            f"and.b32 a, a, 0x000F000F; shl.b32 b, a, 12; shl.b32 a, a, {shift};"
            f"lop3.b32 a, a, b, {0x80008000 | 0x70007 << shift}, 0xA8; {fma} a, a, factor, none;"
        )
    scales = ["$5", "$5", "$6", "$6"] if element == "nvfp4" else ["$6"] * 4
    fields = "".join(
        [f"shr.b32 a, word, {4 * j}; {place} {fma} ${j}, a, {scales[j]}, none;" for j in range(4)]
    )
    constants = f"mov.b32 word, $4; mov.b32 factor, {factor}; mov.b32 none, 0x80008000;"
    return f"{{ .reg .b32 a, b, word, factor, none; {constants} {fields} }}"


@triton.jit
def rows_at(places: tl.tensor, N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Kept inside the matrix. If GATED it has 2 * N rows, and the gate's and up's take turns."""
    return (tl.minimum(places >> GATED, N - 1) + (places & GATED) * N).to(tl.int64)


@triton.jit
def widen_scales(stored: tl.tensor) -> tl.tensor:
    """To float32, whatever they are kept as."""
    if stored.dtype == tl.uint8:
        stored = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@triton.jit
def widen_pairs(stored: tl.tensor) -> tl.tuple:
    """The two E4M3 scales in each int16. By shifts, since older GPUs cannot convert that type."""
    KEPT: tl.constexpr = -(1 << 31) | 0x7F << 20  # the sign, and seven bits about the point
    both = stored.to(tl.int32)
    first = (both << 24 >> 4 & KEPT).to(tl.float32, bitcast=True)
    second = (both << 12 & KEPT).to(tl.float32, bitcast=True)
    return first * 2.0**120, second * 2.0**120


@triton.jit
def load_groups(
    scales: tl.tensor,
    zeros: tl.tensor,
    ELEMENT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,  # divides GROUP
) -> tl.tuple:
    """The scales and zero points of a tile's runs of inputs, as kept: [rows, BLOCK_K / RUN]."""
    first = start + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN
    cells = (rows // SPAN)[:, None] * ((K + GROUP - 1) // GROUP) + first // GROUP
    if zeros is None:
        zero = tl.full(cells.shape, 8 if ELEMENT == "uint4" else 0, tl.int8)
    else:
        zero = tl.load(zeros + cells, mask=first < K, other=0)
    return tl.load(scales + cells, mask=first < K, other=0), zero


@triton.jit
def e2m1(code: tl.tensor) -> tl.tensor:
    """The number in an int32's low four bits."""
    return ((code & 7) << 22 | (code & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _field(packed: tl.tensor, J: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    code = packed.to(tl.int32) >> (4 * J)
    return (code & 15).to(tl.float32) if ELEMENT == "uint4" else e2m1(code)


@triton.jit
def unpack_fields(
    packed: tl.tensor,  # int16 [rows, runs, a run's inputs / 4]
    groups: tl.tuple,  # as from `load_groups`
    ELEMENT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, inputs] of 4-bit weights."""
    N: tl.constexpr = packed.shape[0]
    UNITS: tl.constexpr = packed.shape[1] * packed.shape[2] // 8
    scale, zero = widen_scales(groups[0])[:, :, None], groups[1].to(tl.float32)[:, :, None]
    early = scale  # of a unit's first half
    if ELEMENT == "nvfp4":
        early, scale = widen_pairs(groups[0][:, :, None])
    if _INTERPRETED or tl.target_info.is_hip():  # neither runs PTX
        a = ((_field(packed, 0, ELEMENT) - zero) * early).to(DTYPE)
        b = ((_field(packed, 1, ELEMENT) - zero) * early).to(DTYPE)
        c = ((_field(packed, 2, ELEMENT) - zero) * scale).to(DTYPE)
        d = ((_field(packed, 3, ELEMENT) - zero) * scale).to(DTYPE)
    else:
        bias = early if ELEMENT == "nvfp4" else -zero - (128 if tl.bfloat16 == DTYPE else 1024)
        a, b, c, d = tl.inline_asm_elementwise(
            _unpacking(ELEMENT, tl.bfloat16 == DTYPE),
            "=&r,=&r,=&r,=&r,r,r,r",
            [packed, bias.to(DTYPE), scale.to(DTYPE)],
            dtype=(tl.int16, tl.int16, tl.int16, tl.int16),
            is_pure=True,
            pack=2,
        )
    tile = tl.join(tl.join(a, c), tl.join(b, d)).reshape(N, UNITS, 8, 4)
    return tile.permute(0, 1, 3, 2).to(DTYPE, bitcast=True).reshape(N, 32 * UNITS)


@triton.jit
def unpack_tile(
    values: tl.tensor,
    groups: tl.tuple,  # from `load_groups`, which a loop does well to call a step ahead
    ELEMENT: tl.constexpr,
    K: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    N: tl.constexpr = rows.shape[0]
    RUNS: tl.constexpr = groups[0].shape[1]
    WHOLE: tl.constexpr = K % BLOCK_K == 0
    scale, zero = widen_scales(groups[0])[:, :, None], groups[1].to(tl.float32)[:, :, None]
    if values.dtype.element_ty == tl.int16:
        k = start // 4 + tl.arange(0, BLOCK_K // 4)[None, :]
        packed = tl.load(values + rows[:, None] * (K // 4) + k, mask=(k < K // 4) | WHOLE, other=0)
        tile = unpack_fields(packed.reshape(N, RUNS, BLOCK_K // RUNS // 4), groups, ELEMENT, DTYPE)
    elif ELEMENT == "int8":
        # A byte goes where it adds itself to the float 2^15: the GPU converts integers slowly.
        k = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        pairs = values.to(tl.pointer_type(tl.int16)) + rows[:, None] * (K // 2) + k
        pairs = tl.load(pairs, mask=(k < K // 2) | WHOLE, other=0).to(tl.int32)
        codes = tl.join(pairs << 8, pairs).reshape(N, RUNS, BLOCK_K // RUNS)
        numbers = ((codes & 0xFF00) ^ 0x47008000).to(tl.float32, bitcast=True)
        tile = (numbers * scale - (zero + 32896) * scale).to(DTYPE)
    else:
        k = start + tl.arange(0, BLOCK_K)[None, :]
        stored = tl.load(values + rows[:, None] * K + k, mask=(k < K) | WHOLE, other=0.0)
        tile = (stored.to(tl.float16).reshape(N, RUNS, BLOCK_K // RUNS) * scale).to(DTYPE)
    return tile.reshape(N, BLOCK_K)


@triton.jit
def load_tile(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    ELEMENT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    rows: tl.tensor,  # [outputs] all inside the matrix; int64 if it is large
    start: tl.tensor,  # the first input: a multiple of BLOCK_K, below K
    BLOCK_K: tl.constexpr,  # 32 or more
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[outputs, BLOCK_K] weights, scaled but for `factors`. Zeros past the last input."""
    RUN: tl.constexpr = min(GROUP & -GROUP, BLOCK_K)
    groups = load_groups(scales, zeros, ELEMENT, K, GROUP, SPAN, rows, start, BLOCK_K, RUN)
    return unpack_tile(values, groups, ELEMENT, K, rows, start, BLOCK_K, DTYPE)
