"""`torch.onnx.export` gives a standard graph, which onnxruntime runs at other sizes."""

import pytest
from backends import assert_close, need
from scripts import implementations

import xattn

torch, onnxruntime = need("torch"), need("onnxruntime")
need("onnxscript")

pytestmark = [
    pytest.mark.slow,
    # The exporter's own.
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name:UserWarning"),
]
OPEN = torch.export.Dim.DYNAMIC


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, arrays):
        return self.function(*arrays)


def export(function, arrays, open_axes, opset=23):
    """Return the graph's operators, and a function that runs it."""
    sizes = [dict.fromkeys(axes, OPEN) for axes in open_axes]
    options = {"dynamic_shapes": [sizes], "opset_version": opset, "verbose": False}
    model = torch.onnx.export(Calling(function).eval(), (list(arrays),), **options).model_proto
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [x.name for x in session.get_inputs()]

    def run(*arrays):
        return session.run(None, {n: x.numpy() for n, x in zip(names, arrays, strict=True)})

    return [node.op_type for node in model.graph.node], run


def inputs(batch, queries, keys):
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(batch, *s, 8, generator=generator) for s in [(4, queries), (2, keys)])
    return q, k, torch.arange(batch) * (keys // batch)  # the first item has no key


def fitting(q, k, lengths):
    bias = q[:1, :, :, :1]
    return (
        xattn.attention(q, k, k),
        xattn.attention(k, k, k, causal=True),
        xattn.attention(q, k, k, window=(4, 1), bias=bias),
        xattn.attention(q, k, k, kv_lengths=lengths),
    )


def not_fitting(q, k, lengths):
    extras = {"softcap": 3.0, "alibi": [0.0, 0.1, 0.2, 0.3], "sinks": [1.0, 0.0, 0.0, -1.0]}
    by_item = {"kv_lengths": lengths, "q_offset": lengths - 1}
    return xattn.attention(q, k, k, causal=True, return_lse=True, **extras, **by_item)


def statistics(q, k, lengths):
    stats = xattn.attention_stats(q, k, key_mass=True, kv_lengths=lengths)
    return *stats, xattn.attention_weights(q, k, kv_lengths=lengths)


@pytest.mark.parametrize(
    ("function", "opset", "count"),
    [(fitting, 23, 4), (fitting, 20, 0), (not_fitting, 23, 0), (statistics, 23, 0)],
)
def test_dynamic_batch_and_lengths(function, opset, count):
    operators, run = export(function, inputs(2, 5, 9), [(0, 2), (0, 2), (0,)], opset)
    assert operators.count("Attention") == count
    for sizes in (3, 17, 30), (1, 1, 12), (2, 9, 6):
        q, k, lengths = inputs(*sizes)
        for found, expected in zip(run(q, k, lengths), function(q, k, lengths), strict=True):
            assert_close(found, expected, "float32")

    # NaN in the last key spoils the rows that see it, and no others.
    k[:, :, -1] = torch.nan
    for found, expected in zip(run(q, k, lengths), function(q, k, lengths), strict=True):
        torch.testing.assert_close(torch.from_numpy(found), expected, equal_nan=True)


@pytest.mark.parametrize("entry", ["yes", "raises"])
def test_named_implementations(entry):
    x = inputs(2, 5, 9)[1]

    def function(x):
        names = implementations("`torch.onnx.export`", entry)
        return [xattn.attention(x, x, x, implementation=name) for name in names]

    if entry == "raises":
        with pytest.raises(torch.onnx.OnnxExporterError, match="cannot be exported to ONNX"):
            export(function, [x], [(0, 2)])
    else:
        assert_close(export(function, [x], [(0, 2)])[1](x), torch.stack(function(x)), "float32")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_torchscript_exporter_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="dynamo=True"):
        torch.onnx.export(Calling(fitting), (list(inputs(2, 5, 9)),), tmp_path / "x", dynamo=False)


@pytest.mark.network
def test_minilm():
    transformers = need("transformers")
    xattn.integrations.transformers.register()
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ours, eager = (
        transformers.AutoModel.from_pretrained(name, attn_implementation=kind).eval()
        for kind in ("xattn", "eager")
    )

    def tokens(lengths):
        ids = torch.arange(len(lengths) * max(lengths)).reshape(len(lengths), -1) + 2000
        return ids, (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = ours

        def forward(self, ids, mask):
            return self.model(ids, mask).last_hidden_state

    operators, run = export(Encoder(), tokens([6, 6]), [(0, 1), (0, 1)])
    assert operators.count("Attention") == 6
    with torch.no_grad():
        expected = eager(*tokens([19, 4, 11])).last_hidden_state
    assert_close(run(*tokens([19, 4, 11]))[0], expected, "float32")
