"""Whole models in transformers with "xattn", "sdpa" and "eager": checked, timed and weighed.

    python benchmarks/models.py [--device cuda] [--only TEXT] [--length N] [--seconds N]

It prints a Markdown table. A ratio is the peer's time over xattn's, so above 1 xattn is faster.
The weights are random, which changes no timing.
"""

import argparse
from collections.abc import Callable
from functools import partial

import harness
import torch
import transformers
from harness import duration, mebibytes, print_header, print_row

import xattn

SMALL = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": 512,
}


def prefill(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, logits_to_keep=1).logits


def generate(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    """Four prompts, padded on the left by up to three eighths, and the logits of 32 more tokens."""
    length = ids.shape[1]
    mask = torch.arange(length) >= torch.arange(4)[:, None] * length // 8
    result = model.generate(
        ids.expand(4, -1),
        attention_mask=mask.long().to(ids.device),
        min_new_tokens=32,
        max_new_tokens=32,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits)


def cases(length: int) -> list[tuple[str, transformers.PreTrainedConfig, int, Callable]]:
    small = SMALL | {"max_position_embeddings": length}
    uncapped = small | {"attn_logit_softcapping": None}
    return [
        ("Mistral, prefill", transformers.MistralConfig(**small), length, prefill),
        ("Gemma 2, prefill", transformers.Gemma2Config(**small), length, prefill),
        (
            "Gemma 2 without softcap, prefill",
            transformers.Gemma2Config(**uncapped),
            length,
            prefill,
        ),
        ("GPT-2, prefill", transformers.GPT2Config(), min(length, 1024), prefill),
        ("GPT-2, left-padded generation", transformers.GPT2Config(), min(length, 128), generate),
        (
            "Mistral, left-padded generation",
            transformers.MistralConfig(**small),
            min(length, 128),
            generate,
        ),
    ]


def run_with(name: str, task: Callable, model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    # `set_attn_implementation` refuses "sdpa" for Gemma 2, even one that has no softcap.
    model.config._attn_implementation = name
    with torch.inference_mode():
        return task(model, ids).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="run the models whose name contains this")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=10, help="least time for each model")
    parser.add_argument("--rounds", type=int, default=5, help="fewest timings of each, from 2")
    args = parser.parse_args()
    xattn.integrations.transformers.register()
    weigh = harness.added_memory if args.device == "cpu" else harness.added_cuda_memory

    gpu = "" if args.device == "cpu" else f"{torch.cuda.get_device_name(args.device)}; "
    print(f"{gpu}{harness.hardware(('torch', 'transformers'))}; float32\n")
    print_header("Model", "Tokens", "Attention", "Time", "Spread", "Ratio", "Added MiB")
    for title, config, length, task in cases(args.length):
        if args.only.lower() not in title.lower():
            continue
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).to(args.device).eval()
        ids = torch.randint(config.vocab_size, (1, length), device=args.device)
        capped = getattr(config, "attn_logit_softcapping", None) is not None  # SDPA has no softcap
        names = ["xattn", "eager"] if capped else ["xattn", "sdpa", "eager"]
        runs = {name: partial(run_with, name, task, model, ids) for name in names}
        ours, *others = (run() for run in runs.values())
        for theirs in others:
            torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
        timings = harness.interleave(runs, args.seconds, max(args.rounds, 2))
        for name, (median, spread) in timings.items():
            ratio = f"{median / timings['xattn'].median:.2f}"
            memory = mebibytes(weigh(runs[name]))
            print_row(title, length, name, duration(median), f"{spread:.0%}", ratio, memory)


if __name__ == "__main__":
    main()
