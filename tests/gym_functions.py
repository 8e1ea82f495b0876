"""Every mask and score function of attention-gym, made for `L` queries and `S` keys."""

import warnings

from backends import need

torch = need("torch")
with warnings.catch_warnings(action="ignore"):
    need("attn_gym")
    from attn_gym import masks, mods
    from attn_gym.masks import vsa

BATCH, HEADS, TOKENS = 2, 4, 64  # TOKENS is the most queries or keys


def integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


OFFSETS = torch.tensor([0, 9, 30, 37, TOKENS])
TOP_TILES = integers(8, BATCH, HEADS, 8, 3)
TILE_SIZES = integers(8, 8) + 1
PARENTS = [-1, *(n // 2 for n in range(TOKENS - 1))]

# By the name of the function of attention-gym, and the arguments that it gets.
MASKS = {
    "causal_mask": None,
    "batchify_mask_mod": (masks.causal_mask, 12),
    "generate_block_diffusion_mask": (32, 4),
    "generate_dilated_sliding_window": (12, 3),
    "generate_doc_mask_mod": (masks.causal_mask, OFFSETS),
    "generate_packed_causal_doc_mask_mod": (OFFSETS,),
    "generate_vision_cross_attention_mask_mod": (integers(30, 4, 2) + torch.tensor([0, 20]), 16),
    "generate_global_sliding_window": (3, integers(9, TOKENS) == 0),
    "generate_jetspec_training_mask_mod": (8, 6),
    "generate_jetspec_tree_causal_mask_mod": (5, masks.build_tree_ancestor_matrix(PARENTS, "cpu")),
    "generate_natten": (8, 8, 3, 5),
    "generate_tiled_natten": (8, 8, 3, 3, 4, 2),
    "generate_morton_natten": (8, 8, 3, 3),
    "generate_prefix_lm_mask": (11,),
    "generate_shared_prefix_mask_mod": (OFFSETS, torch.tensor([0, 0, 2, 0])),
    "generate_sliding_window": (7,),
    "generate_sta_mask_mod_2d": ((6, 8), (2, 4), (2, 2), 10),
    "generate_sta_mask_mod_3d": ((3, 4, 4), (1, 2, 4), (1, 2, 2), 10),
    "generate_spatial_head_mask_mod": (5, 6, 10, 2, True, 4),
    "generate_temporal_head_mask_mod": (4, 6, 10, 2),
    "generate_vsa_mask_mod": (TOP_TILES, 8, TILE_SIZES),
    "generate_vsa_padding_mask_mod": (TILE_SIZES, 8),
}


def make_mask(name):
    function = getattr(masks, name, None) or getattr(vsa, name)
    return function if MASKS[name] is None else function(*MASKS[name])


PAIRS = BATCH, TOKENS, TOKENS
ROTARY = BATCH, HEADS, TOKENS, 4

# The shapes of the parameters, and how to make the score function from them.
SCORES = {
    "generate_alibi_bias": ([], lambda make: make(HEADS)),
    "generate_activation_score_mod": ([], lambda make: make()),
    "generate_activation_score_mod-relu": ([], lambda make: make(torch.relu)),
    "generate_activation_score_mod-silu": ([], lambda make: make(torch.nn.functional.silu)),
    "generate_graphormer_spatial_bias": (
        [(HEADS, 6)],
        lambda make, bias: make(bias, integers(6, *PAIRS).int()),
    ),
    "generate_graphormer_edge_bias": (
        [(HEADS, 3, 5)],
        lambda make, bias: make(bias, integers(5, *PAIRS, 3).int(), integers(4, *PAIRS).int()),
    ),
    "generate_mla_rope_score_mod": (
        [ROTARY, (BATCH, 1, *ROTARY[2:])],
        lambda make, q, k: make(q, k, HEADS, 0.5),
    ),
    "generate_sandwich_bias": ([], lambda make: make(HEADS, TOKENS, 8)),
    "generate_tanh_softcap": ([], lambda make: make(2)),
    "generate_tanh_softcap-approx": ([], lambda make: make(2, approx=True)),
}


def make_score(name, *parameters):
    return SCORES[name][1](getattr(mods, name.partition("-")[0]), *parameters)
