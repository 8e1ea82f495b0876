"""Checks of the options that are plain Python values, and are the same at every step of a model."""

from typing import Any

from xattn._api.checks.options import (
    IMPLEMENTATIONS,
    LAYOUTS,
    PRECISIONS,
    check_dropout,
    check_flag,
    check_name,
    check_softcap,
    check_window,
)
from xattn._api.checks.scale import split_scale
from xattn._api.checks.window import split_window
from xattn._api.keywords import DEFAULTS
from xattn._core.array import Array
from xattn._core.call import Spec
from xattn._frameworks.base import Framework
from xattn._kernels.base import Request

UserOptions = dict[str, Any]  # by keyword, not yet checked

# `_check` sees no other option, so a recipe's key holds all that its answer depends on.
SETTINGS = {
    name: DEFAULTS[name]
    for name in (
        *("causal", "window", "scale", "softcap", "dropout"),
        *("layout", "return_lse", "precision", "implementation"),
    )
}


def check_settings(
    framework: Framework, q: Array, options: UserOptions
) -> tuple[Request, Spec, UserOptions]:
    """A `Spec` with no offset, length or function yet, and the options that are left to check.

    A setting that is an array with unknown values becomes one of those.
    """
    if options.get("window") is not None:
        window, mask_mod = split_window(options["window"], options.get("mask_mod"), framework)
        options = options | {"window": window, "mask_mod": mask_mod}
    scale, scale_array = split_scale(options.get("scale"), framework, q)
    options = options | {"scale": scale, "scale_array": scale_array}
    settings = {name: options.get(name, default) for name, default in SETTINGS.items()}
    return *_check(framework, q, settings), options


def _check(framework: Framework, q: Array, settings: UserOptions) -> tuple[Request, Spec]:
    check_name("implementation", settings["implementation"], IMPLEMENTATIONS)
    check_name("layout", settings["layout"], LAYOUTS)
    check_name("precision", settings["precision"], PRECISIONS)
    check_flag("return_lse", settings["return_lse"])
    left, right = check_window(settings["window"], settings["causal"])
    spec = Spec(
        left=left,
        right=right,
        scale=settings["scale"],
        softcap=check_softcap(settings["softcap"], settings["scale"], framework.work_name(q)),
        dropout=check_dropout(settings["dropout"]),
        layout=settings["layout"],
        precision=settings["precision"] if q.dtype == framework.xp.float32 else "highest",
    )
    request = Request(
        framework, settings["implementation"], framework.platform(q), bool(settings["return_lse"])
    )
    return request, spec
