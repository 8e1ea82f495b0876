"""Train one causal attention layer on a sequence that is sharded by length over several ranks.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500 examples/ring.py

Each rank holds its own tokens and a copy of the weights. It uses a GPU for each rank if there are
enough, and otherwise the CPU. Rank 0 also takes the same steps alone, to show that they agree.
"""

import argparse
import copy
import datetime
import os
from functools import partial

import torch
import torch.distributed as dist

import xattn

WIDTH, HEADS, ORDER = 64, 4, "zigzag"


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.out = torch.nn.Linear(WIDTH, WIDTH)
        self.sinks = torch.nn.Parameter(torch.zeros(HEADS))

    def forward(self, x, documents, attend):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(-3)
        y = attend(q, k, v, causal=True, segment_ids=documents, sinks=self.sinks, layout="bshd")
        return self.out(y.flatten(-2))


def train(layer, attend, x, documents, target, steps):
    """Return the loss on these tokens before each step."""
    optimiser, losses = torch.optim.SGD(layer.parameters(), lr=2.0), []
    for _ in range(steps):
        loss = torch.nn.functional.mse_loss(layer(x, documents, attend), target)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens-per-rank", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as the top of the file shows")

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=datetime.timedelta(minutes=2))
    ranks, rank = dist.get_world_size(), dist.get_rank()

    # Every rank makes the same data here. A real job would load only its own tokens.
    torch.manual_seed(0)
    length = ranks * args.tokens_per_rank
    documents = torch.arange(length)[None] * 3 // length
    target = torch.randn(3, WIDTH)[documents]
    whole = target + torch.randn(target.shape), documents, target
    ours = [xattn.ring_shard(x, ranks, rank, axis=1, order=ORDER).to(device) for x in whole]

    # The wrapper averages the weights' gradients over the ranks, the sinks' included.
    layer = Layer()
    sharded = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(layer).to(device))
    losses = train(sharded, partial(xattn.ring_attention, order=ORDER), *ours, args.steps) / ranks
    dist.all_reduce(losses)
    dist.destroy_process_group()

    if rank == 0:
        alone = train(layer, xattn.attention, *whole, args.steps)
        print(f"{length} tokens on {device.type}\nstep  {ranks:>2} ranks    1 rank")
        for step, (ring_loss, loss) in enumerate(zip(losses, alone, strict=True)):
            print(f"{step:>4}  {ring_loss:8.5f}  {loss:8.5f}")


if __name__ == "__main__":
    main()
