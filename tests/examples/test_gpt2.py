"""examples/gpt2.py computes what transformers does, with the real weights."""

import re

import numpy as np
import pytest
from backends import need
from scripts import load_example

NEW_TOKENS = 4
# Plain prose: on repetitive text, transformers' own float32 is over 1e-3 from its float64.
PROMPT = (
    "The lighthouse stood at the end of a long spit of shingle, two miles from the nearest house. "
    "Its keeper had come there as a young man, meaning to stay for one winter, and had now seen "
    "thirty. Every evening he climbed the stairs, trimmed the wick, wound the clockwork that "
    "turned the lens, and wrote the state of the weather in a green book. Supplies arrived by boat "
    "on the first Monday of the month, if the sea allowed it: flour, oil, tea, a bundle of old "
    "newspapers, and sometimes a letter from his sister, who kept a shop inland and could not "
    "understand why anyone would choose to live among gulls. In the autumn of that year a storm "
    "came up from the south, worse than any he could remember. Waves broke over the wall of the "
    "garden and carried off the hens. Towards midnight he noticed a small light low on the water, "
    "rising and falling where no ship had any business to be, close to the rocks that fishermen "
    "called the Teeth. He took down a coil of rope, pulled on his boots, and went out. By morning "
    "there were five strangers asleep on the floor of his kitchen, none of whom spoke a word of "
    "English. Their captain, a tall woman with a broken wrist, drew a map in the ashes of the "
    "stove to show where they had come from. It was a country he had never heard of. They stayed "
    "for nine days, mended the roof, taught him a game of cards, and ate everything in the larder. "
    "When the wind finally dropped, he walked with them down to the"
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.network,
    pytest.mark.usefixtures("rank_promotion_allowed"),
]


@pytest.fixture(scope="module")
def gpt2():
    for module in ("huggingface_hub", "safetensors", "tokenizers"):
        need(module)
    return load_example("gpt2")


@pytest.fixture(scope="module")
def model(gpt2):
    need("torch")
    load = need("transformers").GPT2LMHeadModel.from_pretrained
    return load(gpt2.MODEL, attn_implementation="eager")


def their_tokens(model, prompt, count, **options):
    ids = need("torch").tensor([prompt])
    text = model.generate(
        ids,
        attention_mask=ids.new_ones(ids.shape),
        max_new_tokens=count,
        do_sample=False,
        **options,
    )
    return text[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def expected(gpt2, model):
    """The prompt's tokens, and transformers' logits and greedy continuation."""
    torch, tokens = need("torch"), gpt2.load_tokenizer().encode(PROMPT).ids
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0].numpy()
    return tokens, logits, their_tokens(model, tokens, NEW_TOKENS)


@pytest.mark.only(backend=("numpy", "torch", "jax"))
def test_logits_and_greedy_tokens_match_transformers(gpt2, expected, backend):
    prompt, logits, continuation = expected
    assert len(prompt) > 300
    weights = gpt2.load_weights(backend.framework)
    caches = gpt2.empty_caches(weights, len(prompt) + NEW_TOKENS)
    actual = gpt2.logits(weights, gpt2.forward(weights, prompt, caches))
    assert np.abs(backend.read(actual, "float32") - logits).max() < 1e-3
    assert list(gpt2.generate(weights, prompt, NEW_TOKENS)) == continuation


@pytest.mark.only(backend=("numpy", "torch", "jax"))
def test_beam_search_matches_transformers(gpt2, model, backend):
    prompt = gpt2.load_tokenizer().encode("The lighthouse stood").ids
    expected = their_tokens(model, prompt, 5, num_beams=3, min_new_tokens=5)
    assert expected != their_tokens(model, prompt, 5)
    assert gpt2.beam_search(gpt2.load_weights(backend.framework), prompt, 5, 3) == expected


@pytest.mark.only(backend=("numpy", "torch"))  # on JAX each number of guesses is a new program
def test_speculation_matches_transformers_in_fewer_passes(gpt2, model, backend, monkeypatch):
    prompt = gpt2.load_tokenizer().encode("a b c 1, a b c 2, a b c 3, a").ids
    passes, forward = [], gpt2.forward
    monkeypatch.setattr(gpt2, "forward", lambda *x: passes.append(len(x[1])) or forward(*x))
    tokens = list(gpt2.speculate(gpt2.load_weights(backend.framework), prompt, 8, 4))
    assert tokens == their_tokens(model, prompt, 8)
    # Some guesses were right, and some were taken back.
    assert len(passes) < 8 and sum(passes) > len(prompt) + 8 - 1


def test_command_continues_the_prompt_and_gives_its_speed(gpt2, capsys):
    gpt2.main(["--tokens", "4", "One, two, three, four"])
    text, speed = capsys.readouterr().out.splitlines()
    assert text == "One, two, three, four, five, six"
    assert re.fullmatch(r"\d+\.\d tokens a second", speed)


def test_command_prints_no_control_characters(gpt2, capsys):
    gpt2.main(["--tokens", "0", "a\x1b[2Jb"])
    assert capsys.readouterr().out == "a\\x1b[2Jb\n"


@pytest.mark.parametrize(("count", "message"), [("1024", "holds 1024"), ("-1", "0 or more")])
def test_command_refuses_a_count_that_does_not_fit(gpt2, capsys, count, message):
    with pytest.raises(SystemExit, match="2"):
        gpt2.main(["--tokens", count, "Hello"])
    assert message in capsys.readouterr().err
