"""A pretrained model in bfloat16, with xattn and with SDPA: its prefill, and a fine-tuning step."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import torch
import transformers
from harness import duration, print_header, print_row

import xattn

Step = Callable[[torch.nn.Module, torch.Tensor], torch.Tensor]


def prefill(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():
        return model(ids, logits_to_keep=8).logits


def fine_tune(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    """Both passes, but no update, so that every run does the same. It gives one gradient."""
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    return model.get_input_embeddings().weight.grad


def run_with(attention: str, step: Step, model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    model.set_attn_implementation(attention)
    return step(model, ids).float()


def measure(name: str, length: int, wanted: Callable[[str], bool], rounds: int) -> None:
    xattn.integrations.transformers.register()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=length).input_ids

    print_header("Model", "Work", "Tokens", "xattn", "SDPA", "Ratio", "Results differ by")
    for title, step in ("prefill", prefill), ("fine-tuning step", fine_tune):
        if not wanted(title):
            continue
        runs = {x: partial(run_with, x, step, model, ids) for x in ("xattn", "sdpa")}
        ours, theirs = (run() for run in runs.values())
        # Every layer rounds to bfloat16, so two right answers lie some per cent apart.
        difference = float((ours - theirs).norm() / theirs.norm())
        assert difference < 0.15, f"{title}: the results differ by {difference:.0%}"
        times = harness.interleave(runs, 0, rounds)
        shown = [f"{duration(t.median)} ± {t.spread / 2:.0%}" for t in times.values()]
        ratio = times["sdpa"].median / times["xattn"].median
        print_row(name, title, ids.shape[1], *shown, f"**{ratio:.2f}x**", f"{difference:.1%}")
