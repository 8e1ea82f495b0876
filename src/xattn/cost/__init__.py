"""At what length does attention overtake the feed-forward? Count it.

>>> from xattn.cost import crossover, layer_flops
>>> crossover(heads=12, head_dim=64)
3072
>>> round(layer_flops(1024, heads=12, head_dim=64).quadratic_share, 3)
0.182
"""

from xattn.cost._api import crossover, layer_flops
from xattn.cost._count import LayerCost

__all__ = ["LayerCost", "crossover", "layer_flops"]
