"""`explain`: which kernel a call goes to, and why."""

from dataclasses import dataclass
from typing import Unpack

from xattn._api.checks.call import check_call
from xattn._api.checks.limits import check_limits
from xattn._api.keywords import Options, check_keywords, with_keywords
from xattn._api.layout import arrange
from xattn._api.types import ArrayT
from xattn._frameworks.census import TileShares, tile_shares
from xattn._kernels.table import consider


@dataclass(frozen=True)
class Explanation:
    kernel: str
    skipped: dict[str, str]  # the kernels that come before it, each with its reason
    unit: str | None = None  # for "llvm", what multiplies: "amx", "avx512-bf16" or "vector"
    tiles: TileShares | None = None  # if that can be known without a run

    def __repr__(self) -> str:
        reasons = [f"  not {name}: {reason}" for name, reason in self.skipped.items()]
        unit = "" if self.unit in (None, "vector") else f", on {self.unit}"
        tiles = [] if self.tiles is None else [str(self.tiles)]
        return "\n".join([f"kernel: {self.kernel}{unit}", *reasons, *tiles])


@with_keywords
def explain(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Explanation:
    """The kernel that `attention` would run with these arguments. It runs no attention.

    >>> import numpy as np, xattn
    >>> q = k = v = np.ones((2, 12, 128, 64), dtype=np.float32)
    >>> found = xattn.explain(q, k, v, causal=True)
    >>> found.kernel, found.skipped["sdpa"]
    ('llvm', 'it takes PyTorch tensors')
    >>> print(xattn.explain(*np.ones((3, 4096, 64)), causal=True).tiles)
    tiles of 64 x 128: 48.4% skipped, 48.4% full, 3.1% edge

    It raises what `attention` would for bad arguments, or for a named kernel that refuses.

    Returns:
        An object that prints as a short report, with these attributes.

        - ``kernel``: the kernel's name, as ``implementation`` takes it.
        - ``skipped``: a dict of the kernels that come before it, each with its reason.
        - ``unit``: for ``"llvm"``, what multiplies: ``"amx"``, ``"avx512-bf16"`` or ``"vector"``.
          None for another kernel.
        - ``tiles``: the shares of tiles that are skipped, full and edges. None if that cannot be
          known without a run.
    """
    check_keywords("explain", options)
    if options.get("seed") is None:
        options["seed"] = 0  # drawing one would move PyTorch's generator on
    arrays = {"q": q, "k": k, "v": v}
    framework, request, sizes, given = check_call(arrays, return_lse=return_lse, **options)
    check_limits(framework, sizes, given)
    request = request._replace(platform=request.platform or framework.likely_platform(given.q))
    call = arrange(given, sizes, framework)
    choice = consider(call, request)
    kernel = choice.or_raise(request)
    shape = kernel.tile_shape(call, request)
    tiles = None if shape is None else tile_shares(call, framework, shape)
    return Explanation(kernel.name, choice.skipped, kernel.unit(call, request), tiles)
