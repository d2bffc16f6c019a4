"""Damages a file's bytes, tokens or lines, as a bad disk, a slip of the finger or a careless edit would."""

import collections
import re

TOKEN = re.compile(r"\d+\.\d+(?:e-?\d+)?|\w+|[<>=!]=|\*\*|//|->|\n *| +|.")
NUMBERS = [*map(str, (0, 1, 2, 3, 7, -1, 0.5, 2**31 - 1, 2**31, 2**64)), "1.", "1e999", "0x10", "1_0", "inf", "nan"]
SIGNS = [*"()[]{},:;.=+-*/%&|^~@<>#'\"`\\\t\n\f\0", "()", "[]", "**", "//", "==", "+=", "->", '"""', "\n  ", "\\\n"]
STRANGE = "\u00e9\u00a0\u00b2\u0301\u0663\u200b\u2028\u2212\u201c\ufeff\uff11\U0001d465\x1b\x1c\x85"


def mutate(data, vocabulary, rng):
    """`data` after one to three changes. `vocabulary` has the tokens of other files of its kind."""
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        level = rng.random()
        text = data.decode(errors="surrogateescape")
        if level < 0.15 or not text.split():
            data = _change_bytes(data, rng)
        else:
            text = _change_lines(text, rng) if level < 0.4 else _change_tokens(text, vocabulary, rng)
            data = text.encode(errors="surrogateescape")
    return data


def _change_bytes(data, rng):
    at, other = (rng.randrange(len(data) + 1) for _ in range(2))
    middle = rng.choice([b"", rng.randbytes(1), rng.choice(STRANGE).encode(), data[other : other + 20], b"\r"])
    return data[:at] + middle + data[at + rng.choice([0, 0, 1, 1, 1, 8, len(data)]) :]


def _change_lines(text, rng):
    lines = text.split("\n")
    at, other = (rng.randrange(len(lines)) for _ in range(2))
    match rng.choice(["drop", "drop", "copy", "swap", "swap", "indent", "join"]):
        case "drop":
            del lines[at : at + rng.choice([1, 1, 1, 2, 5])]
        case "copy":
            lines.insert(rng.choice([at, other]), lines[at])
        case "swap":
            other = rng.choice([at - 1, other])
            lines[at], lines[other] = lines[other], lines[at]
        case "indent":
            lines[at] = rng.choice([" ", "  ", "    ", "\t", ""]) + lines[at].removeprefix("  ")
        case "join":
            lines[at : at + 2] = [" ".join(lines[at : at + 2])]
    return "\n".join(lines)


def _change_tokens(text, vocabulary, rng):
    """Mostly puts in a token that stands in a like place elsewhere, since that gets past the parser."""
    tokens = TOKEN.findall(text)
    at = rng.choice([position for position, token in enumerate(tokens) if token.strip()])
    token, choice = tokens[at], rng.random()
    if choice < 0.5:
        at, token = _from_a_like_place(tokens, rng)
        tokens[at] = token
    elif choice < 0.75:
        pool = rng.choice([tokens, [*vocabulary, *NUMBERS]])
        tokens[at] = rng.choice([each for each in pool if _kind(each) == _kind(token)] or [token])
    else:
        sign, number = rng.choice([*SIGNS, *STRANGE]), rng.choice(NUMBERS)
        tokens[at] = rng.choice(["", "", sign, token + sign, number, rng.choice(vocabulary), token * 2, token * 500])
    return "".join(tokens)


def _from_a_like_place(tokens, rng):
    """A position, and another token of its kind that is found between the same neighbours."""
    visible = [(position, token) for position, token in enumerate(tokens) if token.strip(" ")]
    places = collections.defaultdict(list)
    for (_, before), (position, token), (_, after) in zip(visible, visible[1:], visible[2:], strict=False):
        if _kind(token) != "other":
            places[_kind(before, before), _kind(token), _kind(after, after)].append(position)
    varied = [(at, alike) for alike in places.values() if len({tokens[each] for each in alike}) > 1 for at in alike]
    at, alike = rng.choice(varied or [(0, [0])])
    return at, rng.choice([tokens[each] for each in alike if tokens[each] != tokens[at]] or NUMBERS)


def _kind(token, otherwise="other"):
    if token.isidentifier():
        return "name"
    return "number" if token[-1].isdigit() else "operator" if token[0] in "+-*/%&|^<>=!" else otherwise
