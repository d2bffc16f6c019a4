"""Variants of attention whose gradients should all come out as FlashAttention's."""

_TEXT = """axis g = {count}, s = {queries}, t = {keys}, d = {depth}, e = {width}
def f(q: bf16[g, s, d], k: bf16[{heads}t, d], v: bf16[{heads}t, e]{more}) -> bf16[g, s, e]:
    x, back = MM(q, k, d) / sqrt(size(d)), index(s) - index(t)
    {body}
"""
_CAUSAL = "where(back >= 0, x, -inf)"
VARIANTS = {
    "full": ("return MM(softmax(x, t), v, t)", ""),
    "causal": (f"return MM(softmax({_CAUSAL}, t), v, t)", ""),
    "by the logarithm": (f"x = {_CAUSAL}\n    return MM(exp(x - logsumexp(x, t)), v, t)", ""),
    "divided last": ("w = exp(x - Reduce(max, x, t))\n    return MM(w, v, t) / sum(w, t)", ""),
    "window and cap": ("return MM(softmax(where((back >= 0) & (back < 70), 5 * tanh(x / 5), -inf), t), v, t)", ""),
    "a bias for each key": (f"return MM(softmax({_CAUSAL} + b, t), v, t)", ", b: f32[g, t]"),
    "a bias for each pair": ("return MM(softmax(where(back >= 0, x + b, -inf), t), v, t)", ", b: f32[s, t]"),
    "lengths from data": ("return MM(softmax(where(index(t) <= n * 7, x, -inf), t), v, t)", ", n: i32[g]"),
    "dropout": ("return MM(dropout(masked_softmax(x, back >= 0, t), 0.2, 7, (g, s, t)), v, t)", ""),
    "sinks": (
        f"x = {_CAUSAL}\n    m = max(Reduce(max, x, t), sink)\n    w = exp(x - m)\n"
        "    return MM(w / (sum(w, t) + exp(sink - m)), v, t)",
        ", sink: f32[g]",
    ),
    "grouped heads": (f"return MM(softmax({_CAUSAL}, t), v, t)", ""),
}


def variant(name, queries=256, keys=256, depth=64, width=64, heads=2):
    (body, more), own = VARIANTS[name], "" if name == "grouped heads" else "g, "
    sizes = {"queries": queries, "keys": keys, "depth": depth, "width": width, "count": heads}
    return _TEXT.format(**sizes, heads=own, more=more, body=body)
