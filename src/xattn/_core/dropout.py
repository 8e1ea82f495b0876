"""Dropout with no stored mask: a hash of (seed, item, head, query position, key index).

The hash is in int32, the one integer type in which every framework wraps, shifts and adds alike.
"""

from math import prod

from xattn._core.array import Array, Shape
from xattn._core.call import Call
from xattn._core.ops import Block, Ops, Span
from xattn._core.visibility import positions

# The multipliers of MurmurHash3's finaliser, and 2**32 / golden ratio, as signed integers.
_FIRST, _SECOND, _GOLDEN = -0x7A143595, -0x3D4D51CB, -0x61C88647


def _xorshift(x: Array, bits: int) -> Array:
    """``x ^ (x >> bits)`` with a logical shift."""
    return x ^ ((x >> bits) & ((1 << (32 - bits)) - 1))


def _mix(x: Array) -> Array:
    return _xorshift(_xorshift(_xorshift(x, 16) * _FIRST, 13) * _SECOND, 16)


def dropout_streams(low: Array, high: Array, heads: Shape, ops: Ops) -> Array:
    """One hash for each of ``heads = (*batch, Hkv, G)``, from the two words of the seed."""
    xp, batch, head = ops.xp, heads[:-2], heads[-2:]
    items = xp.reshape(ops.indices(Span(0, prod(batch))), (*batch, 1, 1, 1, 1))
    numbers = xp.reshape(ops.indices(Span(0, prod(head))), (*head, 1, 1))
    seed = _mix((xp.reshape(low, (1,)) ^ _mix(xp.reshape(high, (1,)))) + _GOLDEN)
    return _mix(_mix(seed + items * _GOLDEN) + numbers * _GOLDEN)


def dropout_factors(call: Call, block: Block, keys: Span, ops: Ops) -> Array:
    """``1 / (1 - dropout)`` for each weight of the tile that is kept, and 0 for the others."""
    assert call.streams is not None
    rows, spec = block.at_rows(), call.spec
    p, j = positions(call, block, ops), ops.indices(keys)
    if call.origin is not None:
        origin = ops.take(call.origin, rows)
        p, j = p + origin, j + origin
    # Rows and columns are mixed apart, which leaves half a mix to do for each pair.
    pair = _mix(ops.take(call.streams, rows) + p * _GOLDEN) ^ _mix(j + _GOLDEN)
    uniform = _xorshift(pair * _FIRST, 15) * _SECOND
    return ops.xp.astype(uniform >= spec.dropout_threshold, ops.dtype) * spec.dropout_gain
