"""Watch and steer the compiled kernel's jobs, and run both passes with every gradient."""

import contextlib

import numpy as np
import pytest
from scripts import ROOT, run_python

from xattn._api.attention import replays
from xattn._api.checks.call import check_call
from xattn._api.layout import arrange, to_call
from xattn._compile.llvm.launch import JobWriter
from xattn._core.call import DIFFERENTIABLE
from xattn._core.passes import backward_inputs, backward_pass, by_array
from xattn._frameworks.native import EagerNative


@contextlib.contextmanager
def watch_jobs(threads=None):
    """Give a list that gains each job's header. `threads` is used however small the job is."""
    headers = []

    def find_job(writer, length, growing, limit, real=JobWriter.job):
        job = real(writer, length, growing, threads or limit)
        headers.append(job.header)
        return job

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JobWriter, "job", find_job)
        for native in (EagerNative, *EagerNative.__subclasses__()) if threads else ():
            patch.setattr(native, "grain", lambda _: 1)
        replays.clear()  # each knows its grain
        try:
            yield headers
        finally:
            replays.clear()


def both_passes(q, k, v, d_out, implementation="llvm", **options):
    """The result and, unlike `attention_vjp`, the gradients of the options too. For NumPy."""
    arrays = {"q": q, "k": k, "v": v}
    framework, request, sizes, given = check_call(arrays, implementation=implementation, **options)
    request = request._replace(need_lse=True, for_backward=True)
    call, execution = arrange(given, sizes, framework), framework.execution
    wanted = [name for name in DIFFERENTIABLE if getattr(call, name) is not None]
    result = execution.attend(call, request)
    d_out = to_call(d_out, sizes, sizes.groups, framework)
    given = backward_inputs(result, d_out, None)
    grads = execution.pull_back(backward_pass(wanted), call, given, request)
    return {"out": result.out, **by_array(grads)}


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def in_new_process(function, *args):
    """Run a function of this folder where a crash is only a failure. Return what it prints."""
    return run_python(f"""
        import faulthandler, sys
        faulthandler.enable()
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from {function.__module__} import {function.__name__}
        {function.__name__}(*{args!r})
    """)
