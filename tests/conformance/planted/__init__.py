"""The planted bugs, each with its cause and a call on which it is wrong.

`python benchmarks/planted_bugs.py bugs` counts how many of these, and of `kernel_bugs`, are caught.
"""

from conformance.functions import LISTED, UNLISTED
from conformance.planted.backward import BACKWARD
from conformance.planted.base import Bug
from conformance.planted.features import FEATURES
from conformance.planted.forms import FORMS, SINGLE

# The calls that show the bugs of `functions.py`, where the default one does not.
_WITNESSES = {
    "renormalised": {"gain": 1e3},
    "maximum sees the future": {"gain": 1e3},
    "fill -1e4": {"gain": 1e5},
    "no maximum": {"gain": 1e3},
    "no rescaling": {"keys": 100},
    "no rescaling, tiles of 16": {"keys": 100},
    "no rescaling, tiles of 1024": {"keys": 1200},
    "window of 1024": {"keys": 1030},
    "hard-coded": {"head_dim": 16},
    "cycled": {"kv_heads": 2},
    "only v is cycled": {"kv_heads": 2},
    "strides": {"views": True},
    "one far cell": {"keys": 901},
    "one tile edge": {"keys": 513},
    "one skipped tile": {"keys": 800},
    "whole tiles only": {"keys": 256},
    "zero scores are masked": {"gain": 0},
    "one row, 2%": {"keys": 201},
    "one column, 5%": {"head_dim": 64},
    "one head sees ahead": {"heads": 3},
    "dropped tile of many": {"keys": 130},
    "ninth head": {"heads": 9},
    "fifth item": {"batch": 5},
    "scale of one row": {"keys": 1001},
    "scale of long, later items": {"keys": 1025},
    "scale of padded D": {"head_dim": 40},
    "scale of the first call": {"head_dim": 24},
    "one score": {"keys": 151},
    "tail of D": {"head_dim": 136},
    "faint leak": {"later_values": 1e12},
    "leak through a norm of q": {"gain": 100},
    "top 200 keys": {"keys": 250},
    "small weights dropped": {"gain": 4},
    "clamp": {"gain": 1e3},
    "clamp from below": {"gain": 1e4},
    "clamp of values": {"later_values": 1e3},
    "maximum starts at 0": {"gain": 1e3},
    "decoding misses itself": SINGLE,
    "squeezed": SINGLE,
    "leak of values": {"later_values": 1e12},
}
PLAIN = {name: Bug(*entry, _WITNESSES.get(name, {})) for name, entry in (LISTED | UNLISTED).items()}
BUGS = PLAIN | FORMS | BACKWARD | FEATURES
