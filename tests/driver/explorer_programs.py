"""Programs for both kinds of test of the explorer."""

from pathlib import Path

MASKED = """axis seq = 256, kv = seq, dim = 64

def masked(q: bf16[seq, dim], k: bf16[kv, dim],
           v: bf16[kv, dim]) -> bf16[seq, dim]:
    products = MM(q, k, over=dim)
    visible = index(kv) <= index(seq)
    kept = where(visible, products, -inf)
    # a comment
    shares = softmax(kept, over=kv)
    mixed = MM(shares, v, over=kv)
    return mixed
"""

# It means something to HTML, a script, a style, a comment, a jaxpr's scopes, a terminal and the direction of text.
HOSTILE = "</script></style><img src=x onerror=alert(1)><!--\"'&lt;{{7*7}}/: \\\u202e\x1b[2J\x0c"
SHOWN = HOSTILE.replace("\u202e", "\\u202e").replace("\x1b", "\\x1b").replace("\x0c", "\\x0c")
HOSTILE_FILE = HOSTILE.replace("/", "") + ".hrir"
HOSTILE_IR = """hrir 1
# @
program `@` after parse
axis `@n` = 64
input `@x`: f32[`@n`]
output `@y`: f32[`@n`]

nest `@e`:
  `@e`: f32[`@n`] = exp(`@x`[`@n`])
nest __proto__:
  __proto__: f32 = reduce add(`@e`[`@n`] over `@n`)
nest `@y`:
  `@y`: f32[`@n`] = `@e`[`@n`] / __proto__[]
""".replace("@", HOSTILE)


def save(folder):
    for name, text in {"masked.hr": MASKED, HOSTILE_FILE: HOSTILE_IR}.items():
        Path(folder, name).write_text(text, encoding="utf-8")
