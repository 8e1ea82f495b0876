"""A keyword that a layer passes to its attention function is used or refused, never dropped."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from tiny_models import IDS, LEFT, RIGHT, assert_same, pair, torch, transformers

import xattn
from xattn.integrations.transformers import _keywords
from xattn.integrations.transformers._attention import attention_forward as attention_interface

Q, K, V = torch.randn(3, 2, 4, 14, 8, generator=torch.Generator().manual_seed(0))
PADDING = RIGHT.bool()[:, None, None, :]


class Layer(torch.nn.Module):
    def forward(self, mask=None, temperature=None, **kwargs):
        return attention_interface(
            self, Q, K, V, mask, temperature=temperature, max_length_q=14, **kwargs
        )[0].transpose(1, 2)


@torch.no_grad()
@pytest.mark.parametrize("padding", [None, LEFT, RIGHT], ids=["none", "left", "right"])
def test_a_sparse_model(padding):
    real = ... if padding is None else padding.bool()
    assert_same(pair("deepseek-v3.2"), lambda m: m(IDS, attention_mask=padding).logits[real])


def test_a_sparse_model_generates():
    def run(model):
        settings = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return model.generate(IDS, attention_mask=LEFT, max_new_tokens=3, **settings).logits

    assert_same(pair("deepseek-v3.2"), run)


@pytest.mark.parametrize("kind", ["none", "boolean", "additive"])
def test_indices_hide_every_other_key(kind):
    indices = torch.randint(-1, 16, (2, 14, 5), generator=torch.Generator().manual_seed(0))
    seen = (indices[..., None] == torch.arange(14)).any(-2)[:, None]
    mask = {"boolean": PADDING, "additive": PADDING.float().log()}.get(kind)
    expected = xattn.attention(Q, K, V, mask=seen if mask is None else seen & PADDING)
    torch.testing.assert_close(Layer()(mask, indices=indices.int()), expected)


@pytest.mark.parametrize("indices", [torch.ones(2, 4, 14, 3).long(), torch.ones(2, 14, 3), [1]])
def test_indices_of_another_kind_raise(indices):
    with pytest.raises(ValueError, match=r"indices, which must be integers of shape \(2, 14, top"):
        Layer()(PADDING, indices=indices)


@pytest.mark.parametrize("mask", [None, PADDING], ids=["no-mask", "mask"])
@pytest.mark.parametrize("name", ["head_mask", "block_indices", "block_table", "temperature"])
def test_a_keyword_that_cannot_be_applied_raises(name, mask):
    with pytest.raises(ValueError, match=f'Layer passes {name}.*attn_implementation="eager"'):
        Layer()(mask, **{name: torch.ones(4)})


def test_keywords_for_other_layers_are_ignored():
    out = Layer()(labels=IDS, use_cache=True, head_mask=None)
    torch.testing.assert_close(out, xattn.attention(Q, K, V))


@pytest.mark.slow
def test_only_block_indices_is_refused_of_all_that_the_installed_models_pass():
    passed = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        source = path.read_text(encoding="utf-8")
        # Parsing only the calls takes a fraction of the time that the whole files would.
        for _, call in re.findall(r"(?ms)^( +)[^\n]* = (attention_interface\($.*?^\1\))", source):
            passed |= {keyword.arg for keyword in ast.parse(call).body[0].value.keywords}
    used = inspect.signature(attention_interface).parameters
    assert {"softcap", "indices"} <= passed
    assert passed - {None, *used, *_keywords._HARMLESS} == {"block_indices"}
