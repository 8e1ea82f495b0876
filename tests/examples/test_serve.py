"""examples/serve.py gives each request the tokens that it gets alone, with the real weights."""

import re

import pytest
from backends import need
from scripts import ROOT, load_example

pytestmark = [pytest.mark.slow, pytest.mark.network]

SHARED = (
    "The lighthouse stood at the end of a long spit of shingle, two miles from the nearest house."
)
PROMPTS = [
    " Its keeper had come there as a young man, meaning to stay for one winter, and",
    " One",
    " By morning there were",
]


@pytest.fixture
def serve(monkeypatch):
    for module in ("huggingface_hub", "safetensors", "tokenizers"):
        need(module)
    monkeypatch.syspath_prepend(ROOT / "examples")
    return load_example("serve")


@pytest.mark.parametrize("int8", [False, True], ids=["float32", "int8"])
def test_each_request_gets_the_tokens_that_it_gets_alone(serve, monkeypatch, int8):
    tokenizer, weights = serve.gpt2.load_tokenizer(), serve.gpt2.load_weights("numpy")
    shared, *prompts = (tokenizer.encode(text).ids for text in (SHARED, *PROMPTS))
    if int8:
        alone = [serve.serve(weights, serve.Pool(4, True), [shared + x], 3)[0] for x in prompts]
    else:
        alone = [list(serve.gpt2.generate(weights, shared + x, 3)) for x in prompts]

    passes, attend = [], serve.Pool.attend
    monkeypatch.setattr(serve.Pool, "attend", lambda *x: passes.append(x[3:]) or attend(*x))
    pool = serve.Pool(4, int8)  # too small for all three, so one waits for another's pages
    assert serve.serve(weights, pool, prompts, 3, shared, budget=10) == alone
    assert sorted(pool.free) == [0, 1, 2, 3]
    # Some pass mixed a step with a chunk, on a page that both read.
    mixed = [table for table, _, bounds in passes if bounds[1] == 1 and bounds[-1] > len(table) > 1]
    assert mixed and all(table[0, 0] == table[1, 0] for table in mixed)


def test_command_continues_every_prompt(serve, capsys):
    serve.main(["--int8", "--tokens", "2", "One, two, three, four", "a\x1b[2Jb"])
    first, *second, speed = capsys.readouterr().out.splitlines()
    assert first == "One, two, three, four, five"
    assert second[0].startswith("a\\x1b[2Jb")
    assert re.fullmatch(r"\d+\.\d tokens a second", speed)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--tokens 1024", "holds 1024"), ("--pages 1", "needs --pages 2"), ("--chunk 0", "1 or more")],
)
def test_command_refuses_what_cannot_run(serve, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        serve.main([*flags.split(), "Hello"])
    assert message in capsys.readouterr().err
