"""Read a model's layers by building it with transformers and watching one forward pass.

`build` makes the model on the meta device. `hollow` runs it without weights or arithmetic, and
notes each matrix product. `watch` adds the layers, the attention calls and the cache. `layers`
turns those notes into sizes, and `masks` finds each mask's shape. `read` puts them together.

These modules import PyTorch and transformers.
"""
