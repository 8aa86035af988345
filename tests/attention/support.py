"""Arguments for attention in each layout, and an fp64 oracle that shares no code with it."""

import itertools
import math

import torch

import gdn_ops
from tests.harness.compare import assert_within

LAYOUTS = ("dense", "packed", "cache", "left-padded", "paged", "packed-cache", "packed-paged")
LIMITS = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 2e-6}


def make_attention(
    device,
    layout="dense",
    queries=(5, 5),
    keys=(9, 9),
    heads=(4, 2),
    dim=64,
    dtype=torch.bfloat16,
    causal=True,
    gated=False,
    page_size=16,
    spare=math.nan,
):
    """Sequences of these lengths, with `spare` wherever no sequence has a key or a query.

    Layouts that need equal lengths take the first.
    """

    def draw(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    def spread(spans, rows, size, heads):
        x = torch.full((rows, size, heads, dim), spare, device=device, dtype=dtype)
        for row, start, end in spans:
            x[row].narrow(0, start, end - start).copy_(draw(end - start, heads, dim))
        return x

    def indices(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    count, arguments = len(queries), {"causal": causal}
    query_room = [(n, 0, queries[0]) for n in range(count)], count, queries[0]
    if layout.startswith("packed"):
        edges = list(itertools.accumulate(queries, initial=2))
        query_room = [(0, 2, edges[-1])], 1, edges[-1] + 3
        arguments["cu_seqlens"] = indices(edges)
    if layout == "dense":
        key_room = [(n, 0, keys[0]) for n in range(count)], count, keys[0]
    elif layout == "packed" and keys == queries:
        key_room = query_room
    elif layout == "packed":
        edges = list(itertools.accumulate(keys, initial=1))
        key_room = [(0, 1, edges[-1])], 1, edges[-1] + 2
        arguments["cu_seqlens_k"] = indices(edges, torch.int64)
    elif layout == "left-padded":
        end = max(keys) + 1
        key_room = [(n, end - length, end) for n, length in enumerate(keys)], count, end + 2
        arguments["key_starts"] = indices([end - length for length in keys], torch.int64)
        arguments["key_lengths"] = indices([end] * count)
    elif layout.endswith("cache"):
        key_room = [(n, 0, length) for n, length in enumerate(keys)], count, max(keys) + 3
        arguments["key_lengths"] = indices(keys, torch.int64)
    else:
        width = max(keys) // page_size + 1
        table, spans = [[-1] * width for _ in keys], []
        for n, length in enumerate(keys):
            for i, first in enumerate(range(0, length, page_size)):
                table[n][i] = (width - 1 - i) * count + n + 1
                spans.append((table[n][i], 0, min(page_size, length - first)))
        key_room = spans, width * count + 1, page_size
        arguments |= {"key_lengths": indices(keys), "page_table": indices(table)}
    tensors = {"q": spread(*query_room, heads[0])}
    tensors |= {name: spread(*key_room, heads[1]) for name in "kv"}
    return tensors | ({"gate": spread(*query_room, heads[0])} if gated else {}) | arguments


def in_fp64(q, k, v, *, causal=False, scale=None, gate=None, **indices):
    """Differentiable in its tensors, if they are fp64."""
    q, k, v = (x.double() for x in (q, k, v))
    lists = {name: x.tolist() for name, x in indices.items()}
    edges, group = lists.get("cu_seqlens"), q.shape[2] // k.shape[2]
    output, lse = torch.zeros_like(q), q.new_full(q.shape[:3], -math.inf)
    for n in range(len(edges) - 1 if edges else len(q)):
        row, first, last = (0, edges[n], edges[n + 1]) if edges else (n, 0, q.shape[1])
        keys, values = (_keys_of(x, n, lists).repeat_interleave(group, 1) for x in (k, v))
        if causal or len(keys) == 0:
            first = max(first, last - len(keys))
        if first == last:
            continue
        scores = q[row, first:last].transpose(0, 1) @ keys.permute(1, 2, 0)
        scores = scores * (scale or 1 / math.sqrt(q.shape[3]))
        if causal:
            later = torch.arange(len(keys)) - len(keys) > torch.arange(first - last, 0)[:, None]
            scores = scores.masked_fill(later.to(q.device), -math.inf)
        mixed = (scores.softmax(2) @ values.transpose(0, 1)).transpose(0, 1)
        if gate is not None:
            mixed = mixed * gate[row, first:last].double().sigmoid()
        output[row, first:last], lse[row, first:last] = mixed, scores.logsumexp(2).T
    return output, lse.mT


def _keys_of(x, n, lists):
    if "page_table" in lists:
        return x[lists["page_table"][n]].flatten(0, 1)[: lists["key_lengths"][n]]
    if "key_lengths" in lists or "key_starts" in lists:
        start, end = (lists[x][n] if x in lists else None for x in ("key_starts", "key_lengths"))
        return x[n, start:end]
    edges = lists.get("cu_seqlens_k", lists.get("cu_seqlens"))
    return x[0, edges[n] : edges[n + 1]] if edges else x[n]


def assert_attention(results, arguments):
    """Judges each token apart, so that a fault at one edge cannot hide among the rest."""
    (output, lse), (want, want_lse) = results, in_fp64(**arguments)
    assert output.dtype == arguments["q"].dtype and lse.dtype == torch.float32
    assert_within(output.flatten(0, 1), want.flatten(0, 1), LIMITS[output.dtype], per=0)
    torch.testing.assert_close(lse.double(), want_lse, rtol=2e-6, atol=2e-5)


def checked(target, arguments):
    results = gdn_ops.gqa_attention(**arguments, backend=target.backend)
    assert_attention(results, arguments)
    return results


def gradients_of(function, arguments, d_output, dtype=None):
    """By name. `dtype` casts the differentiable arguments first."""
    names = [name for name in ("q", "k", "v", "gate") if name in arguments]
    leaves = {name: arguments[name].detach().to(dtype).requires_grad_() for name in names}
    output, _ = function(**arguments | leaves)
    gradients = torch.autograd.grad(output, list(leaves.values()), d_output.to(output.dtype))
    return dict(zip(names, gradients, strict=True))
