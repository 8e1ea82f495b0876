"""Refuses the keywords that xattn does not apply, where dropping them could change the result.

A layer passes on whatever the model's caller gave, such as ``use_cache`` or ``labels``, so an
unknown keyword is not an error in itself. One that the layer spells out in its own call is meant
for the attention function, and is refused unless it is known to change nothing.
"""

import ast
import functools
import inspect

import torch

# These change the result, whoever passes them. The last three are a paged cache.
_UNSUPPORTED = ("head_mask", "block_indices", "block_table", "k_cache", "v_cache")
# Hints for flash attention. Packed `position_ids` reach xattn through the mask.
_HARMLESS = ("deterministic", "max_length_q", "max_length_k", "position_ids")


def refuse_unsupported(module: torch.nn.Module, keywords: dict[str, object]) -> None:
    """Raise if one of ``keywords``, which xattn would ignore, is meant to change the result."""
    for name in (*_UNSUPPORTED, *_own_keywords(type(module))):
        if keywords.get(name) is not None and name not in _HARMLESS:
            raise ValueError(
                f"{type(module).__name__} passes {name}, which may change the result and which "
                'xattn cannot apply. Use attn_implementation="eager" for this model'
            )


@torch.compiler.assume_constant_result
def _own_keywords(layer: type) -> tuple[str, ...]:
    # torch.compile would trace through the cache and into the parser without this wrapper.
    return _parse_keywords(layer)


@functools.cache
def _parse_keywords(layer: type[torch.nn.Module]) -> tuple[str, ...]:
    """The keywords in the layer's calls to ``attention_interface``, as every model names it."""
    try:
        # The `if` makes an indented method parse, whatever the margin of its strings.
        tree = ast.parse("if True:\n" + inspect.getsource(layer.forward))
    except (AttributeError, OSError, SyntaxError, TypeError):
        return ()  # No source to read, as for a class typed at the prompt.
    return tuple(
        keyword.arg
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "attention_interface"
        for keyword in call.keywords
        if keyword.arg
    )
