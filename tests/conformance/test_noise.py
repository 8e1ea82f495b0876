"""`check_decoding` and `compare` tell rounding in 16 bits from a fault, or say they cannot."""

import numpy as np
import pytest
from backends import need

from xattn.conformance import check_decoding, compare

X = np.random.default_rng(0).standard_normal((1, 24, 64)).astype(np.float16)


def noisy(phase, fault=0.0):
    """The identity, with errors above float16's usual bound. `fault` scales values above 3."""

    def model(x):
        wide = x.astype(np.float32)
        return (wide + 0.02 * np.sin(1e3 * wide + phase) + fault * (wide > 3)).astype(x.dtype)

    return model


def decoding(other, **keywords):
    return check_decoding(noisy(0), lambda x, _: (other(x), None), X, **keywords)


def comparing(other, **keywords):
    return compare(noisy(0), other, X, backends=("numpy", "numpy"), **keywords)


def in_float32(x):
    assert x.dtype == np.float32
    return x


@pytest.mark.parametrize("run", [decoding, comparing])
def test_a_reference_decides_what_is_otherwise_inconclusive(run):
    for other, is_right in ((noisy(2), True), (noisy(2, fault=0.4), False)):
        report = run(other)
        assert not report.passed and not report.failures
        assert str(report).startswith("INCONCLUSIVE") and "pass reference=" in str(report)
        report = run(other, reference=in_float32)
        assert (report.passed, bool(report.failures)) == (is_right, not is_right)


@pytest.mark.parametrize("run", [decoding, comparing])
def test_an_error_that_stands_out_fails_without_one(run):
    assert run(noisy(2, fault=2)).failures and run(lambda x: -x).failures
    assert run(noisy(2), tolerance=0.02).failures


@pytest.mark.parametrize("run", [decoding, comparing])
def test_a_reference_that_is_another_model_is_an_error(run):
    with pytest.raises(ValueError, match="in float32"):
        run(noisy(2), reference=lambda x: -x)


@pytest.mark.slow
@pytest.mark.network
def test_a_real_model_in_bfloat16_is_not_failed_and_a_skipped_position_is():
    torch, transformers = need("torch"), need("transformers")
    name, load = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        transformers.AutoModelForCausalLM.from_pretrained,
    )
    model, exact = load(name, dtype=torch.bfloat16), load(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        "The keeper climbed the stairs every evening"
    )
    ids = torch.tensor([tokens.input_ids])

    def stepper(skip_at):
        def step(new, cache):
            cache = transformers.DynamicCache(config=model.config) if cache is None else cache
            start = cache.get_seq_length()
            positions = torch.arange(new.shape[1])[None] + start + 2 * (start >= skip_at)
            return model(new, None, positions, cache, use_cache=True), cache

        return step

    assert check_decoding(model, stepper(99), ids, reference=exact).passed
    assert check_decoding(model, stepper(5), ids, reference=exact).first_mismatch == 5
    eager = load(name, dtype=torch.bfloat16, attn_implementation="eager")
    a, b, c = (lambda x, m=m: m(x).logits for m in (model, eager, exact))
    assert not compare(a, b, ids.numpy(), backends=("torch", "torch")).failures
    assert compare(a, b, ids.numpy(), backends=("torch", "torch"), reference=c).passed
