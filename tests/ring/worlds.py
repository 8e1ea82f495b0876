"""Real processes in a Gloo process group on the loopback interface, which run what tests send."""

import datetime
import multiprocessing
import os
import socket
import warnings
from unittest import mock

PATIENCE = 180  # seconds; reached only if a rank hangs


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(pipe, rank, size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = loopback()
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE / 2)
    dist.init_process_group("gloo", store.as_uri(), timeout, size, rank)
    warnings.simplefilter("error")
    while True:
        function, args, kwargs = pipe.recv()
        try:
            pipe.send(function(*args, **kwargs))
        except Exception as error:
            pipe.send(error)


class World:
    def __init__(self, size, folder):
        # PyTorch is imported once, by the server from which every rank is forked.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "xattn._ring.torch", "pytest"])
        self.size, self.pipes, self.processes = size, [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            args = theirs, rank, size, folder / "store"
            self.processes.append(context.Process(target=_serve, args=args, daemon=True))
            with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):  # the server imports Triton
                self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def attempt(self, function, *args, **kwargs):
        """What each rank returns or raises, in rank order: EOFError for one that has died."""
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        outcomes = []
        for rank, pipe in enumerate(self.pipes):
            assert pipe.poll(PATIENCE), f"rank {rank} hangs"
            try:
                outcomes.append(pipe.recv())
            except EOFError as error:
                outcomes.append(error)
        return outcomes

    def run(self, function, *args, **kwargs):
        outcomes = self.attempt(function, *args, **kwargs)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
