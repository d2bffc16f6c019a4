"""A hypothesis strategy for well-formed programs, rich in reductions that depend on each other."""

from dataclasses import dataclass

from hypothesis import strategies as st

AXES = ("a", "b", "c")

_UNARY = [
    "tanh({})",
    "Map(abs, {})",
    "-{}",
    "{} * 0.5",
    "{} / 3",
    "{} + 1",
    "sin({})",
    "relu({})",
    "{} ** 2",
    "sigmoid({})",
]
_BINARY = ["{} + {}", "{} * {}", "{} - 0.5 * {}", "Zip(max, {}, {})", "{} / (1 + abs({}))"]
_ALONG = [
    "softmax({x}, over={over})",
    "softmax({x} * 0.3, over={over})",
    "softmax(2 * tanh({x}), over={over}) ** 2",
    "log_softmax({x}, over={over})",
    "exp({x} - logsumexp({x}, over={over}))",
    "exp2((Reduce(min, {x}, over={over}) - {x}) / 2)",
    "rmsnorm({x}, over={over}, eps=0.1)",
    "layernorm({x}, over={over}, eps=0.1)",
    "{x} - mean({x}, over={over})",
    "Zip(lambda p, q: p * tanh(q), {x}, Map(lambda p: p + stop_gradient(uniform(3, over={over})), {x}))",
    "softmax(where({x} > 1, -inf, {x}), over={over})",
    "{x} / (1 + Reduce(max, abs({x}), over={over}))",
    "masked_softmax({x}, {mask}, over={over})",
    "softmax(where({mask}, {x} / 3, -inf), over={over})",
    "softmax(where({mask}, {x}, -inf) - index({first}) / 4, over={over})",
    "where({mask}, softmax({x}, over={over}), 0)",
    "dropout(softmax({x}, over={over}), 0.3, 5, over={over})",
    "cumsum({x}, over={first})",
    "Scan(add, softmax({x}, over={over}), over={first}, reverse=True)",
    "{x} - Scan(max, {x}, over={first})",
    "Scan(mul, 1 + tanh({x}) / 4, over={first}, reverse=True) * cumsum({x} > 0, {first})",
    "second(Scan(step, (tanh({x}), {x}), over={first}, init=(1.0, 0.0)))",
    "second(Scan(step, (cos({x}), 1.0), over={first}, init=(1.0, 0.0), reverse=True))",
    "first(TopK({x}, over={first}, into={first}))",
    "where({x} < Reduce(min, first(TopK({x}, {first}, {first}_top)), {first}_top), 0, {x})",
]
_ACROSS = [
    "sum({x}, over={over})",
    "mean({x}, over={over})",
    "variance({x}, over={over})",
    "logsumexp({x}, over={over})",
    "Reduce(max, {x}, over={over})",
    "Reduce(min, where({mask}, {x}, 9), over={over})",
    "Reduce(mul, 1 + tanh({x}) / 4, over={over})",
    "Reduce(lambda p, q: sqrt(p * p + q * q), {x}, over={over}, init=0.0)",
    "sum(where({mask}, {x}, 0), over={over})",
    "-sum(softmax({x}, over={over}) * log_softmax({x}, over={over}), over={over})",
    "mean(({x} - mean({x}, over={over})) ** 4, over={over})",
    "sum(softmax(where({mask}, {x}, -inf), over={over}) * {x}, over={over})",
    "-sum(Map(lambda p: where(p > 0, p * log(p), 0), softmax(where({mask}, {x}, -inf), over={over})), over={over})",
    "sum(Map(lambda p: where(p == 0, 0, p * log(p)), relu({x}) / sum(relu({x}), over={over})), over={over})",
    "sum(softmax(sin({x}), {over}) * ({x} - sum(softmax(sin({x}), {over}) * {x}, {over})) ** 2, {over})",
    "sum(Map(lambda p: p * log(where(p > 0, p, 1)), softmax(where({mask}, {x}, -inf), {over})), {over})",
    "sum(Zip(lambda p, q: p * log(p / q), softmax({x}, {over}), softmax(cos({x}), {over})), {over})",
    "sum({mask} * ({x} - sum({mask} * {x}, {over}) / (1 + sum({mask} * cos({x}) ** 2, {over}))) ** 2, {over})",
    "Reduce(argmax, {x}, over={first}) * 0.5",
    "sum(cumsum({x}, {first}) * {x}, {first})",
    "sum(second(TopK({x}, {first}, {first}_top)) / (1 + index({first}_top)), {first}_top)",
    "logsumexp(first(TopK({x}, {first}, {first}_top)), {first}_top)",
    "Gather(log_softmax({x}, over={first}), n % size({first}), over={first})",
]
_ENDINGS = [
    "logsumexp({x}, over={over})",
    "variance({x}, over={over})",
    "MM(softmax({x}, over={over}), Map(cos, {x}), over={over})",
    "-Reduce(add, Zip(mul, softmax({x}, over={over}), log_softmax({x}, over={over})), over={over})",
]
_TRIPS = [
    "softmax({v}, {over}) + i / 8",
    "Scatter(replace, {v}, i, mean(tanh({v}), {over}), {over})",
    "Scatter(add, {v}, i + 1, Gather({v}, i, {over}) / 2, {over})",
    "Scatter(max, {v}, n - i, 0.5, {over}) - {v} / 4",
]
_BRANCHES = [
    "if n % 2 == {k} % 2:\n        {v} = {new}",
    "if sum({v}, {axes}) > {k} - 1.03:\n        {v} = {new}\n    else:\n        {v} = {v} * {v} / 2",
    "if n < {k}:\n        {v} = -{v}\n    elif (n + {k}) % 3:\n        {v} = {new}\n    else:\n        {v} = sin({v})",
]
# Of a value with the axes `t` and `d`. Each keeps them, and `twin` has the size of `t`.
_STRUCTURED = [
    "MM(where({back} >= 0, MM({x}, {then}, {d}) * exp(-0.3 * {back}), 0), cos({then}), {t}_twin)",
    "MM(MM(sin({x}), {then}, {d}) * ({back} < 0), {then}, {t}_twin)",
    "rename(sum({x} * cumsum(cos({x}) * {other}, {t}), {d}), {d}_twin, {d})",
    "rename(sum({x} * second(Scan(step, (tanh({x}), {x} * {other}), {t}, (1.0, 0.0))), {d}), {d}_twin, {d})",
    "MM(masked_softmax(MM({x}, {then}, {d}), {ids} == rename({ids}, {t}, {t}_twin), {t}_twin), {then}, {t}_twin)",
    "MM(softmax(where((index({t}_twin) >= min({ids}, index({t}))) & ({back} >= 0), {then}, -inf), {t}_twin), "
    "{then}, {t}_twin)",
    "rename(MM({x}, Gather(sin(index({t}_top) + mean({x} * {other}, {rest})), {ids}, {t}_top), {d}), {d}_twin, {d})",
]
# Each keeps the axes of `x`. The odd offsets keep a last bit from deciding a rounding.
_QUANTISED = [
    "{x} + round(3 * {x} + 0.137) / 4",
    "{x} * cast(5 * {x} + 0.137, i4) / 4",
    "{x} - mean(cast(90 * {x} + 0.137, u8), {over}) / 99",
    "{x} * (nibbles_{first} + 0.5) / 4",
    "{x} * sum(unpack(bytes_{first}, f4e2m1, half) * (1 + index(half)), half) / 6",
    "MM(sin({x} + index(half)), unpack(bytes_{first}, i4, half) / 8, half)",
    "{x} + Reduce(max, unpack((index({first}) + n) * 0x1E3779B9, i8, quarter), quarter) / 99",
    "{x} + ((bytes_{first} >> index({first}) - 1) - (n << nibbles_{first} & 7)) / 200",
    "{x} - Gather({x}, cast(bytes_{first} >> 5, u4), {first}) / 2",
    "where(bytes_{first} >> 6 != index({first}) >> 1, {x}, cos({x}))",
    "{x} * cast((index({first}) + n) % 7 * 0.9 - 0.1, f4e2m1) / cast(1.1 + n * 1.1, f8e8m0)",
]
_PACKED = {"bytes": "u8", "nibbles": "i4"}  # parameters along one axis, for the programs that use them
_HELPERS = """def step(p, q):
    (gate, so_far), (next_gate, addend) = p, q
    return gate * next_gate, next_gate * so_far + addend
def first(pair):
    one, other = pair
    return one
def second(pair):
    one, other = pair
    return other"""
_MASKS = [
    "index({0}) <= index({1})",
    "index({0}) > index({1}) - 2",
    "(index({1}) - index({0}) >= 0) & (index({1}) - index({0}) < 3)",
    "(index({0}) < 2) | (index({0}) // 2 <= index({1}) // 2)",
    "~(2 * index({0}) >= index({1}) + 3)",
    "abs(index({0}) - index({1})) < 2",
    "abs(index({1}) - index({0})) >= 2",
    "index({0}) // 3 == index({1}) // 3",
    "index({0}) != index({1})",
    "index({0}) < n",
    "index({0}) >= index({1}) + n - 4",
    "index({0}) % 3 != 1",
    "(index({0}) + n) // 3 * 5 % 4 == (index({1}) + n) // 3 * 5 % 4",
    "(index({0}) < 1) | (abs(index({0}) - index({1})) < 2) | (index({1}) < 1)",
    "(index({0}) <= index({1})) & ((index({0}) > index({1}) - n % 3) | (index({0}) < 2))",
]


@dataclass(frozen=True)
class Generated:
    text: str
    options: dict


@st.composite
def programs(draw):
    sizes = {axis: draw(st.sampled_from([5, 7, 8, 3, 2, 1])) for axis in AXES}
    shapes = draw(st.lists(st.permutations(AXES), min_size=1, max_size=3))
    values = {f"x{number}": tuple(axes[: draw(st.sampled_from([2, 2, 3, 1]))]) for number, axes in enumerate(shapes)}
    parameters = [f"{name}: f32[{', '.join(axes)}]" for name, axes in values.items()]

    lines = []
    for number in range(draw(st.integers(1, 5))):
        names = list(values)[::-1]  # the simplest choice is the newest value, which makes chains
        x, y = draw(st.sampled_from([names[0], *names])), draw(st.sampled_from(names[::-1]))
        text, axes = draw(_pattern(x, values[x], y, values[y]))
        values[f"v{number}"] = axes
        lines.append(f"    v{number} = {text}")
        if axes and draw(st.sampled_from([False] * 7 + [True])):
            body = draw(st.sampled_from(_TRIPS)).format(v=f"v{number}", over=draw(st.sampled_from(axes)))
            lines.append(f"    for i in {draw(st.sampled_from(AXES))}:\n        v{number} = {body}")
        if axes and draw(st.sampled_from([False] * 7 + [True])):
            fields = {"v": f"v{number}", "axes": f"({', '.join(axes)},)", "k": draw(st.integers(0, 9))}
            new = draw(st.sampled_from(_ALONG[:9]))
            lines.append(
                "    " + draw(st.sampled_from(_BRANCHES)).format(new=new.format(x=fields["v"], over=axes[0]), **fields)
            )

    # Most programs end in a sum that needs an earlier reduction of the same sweep.
    last = list(values)[-1] if values[list(values)[-1]] else "x0"
    if ending := draw(st.sampled_from([*_ENDINGS, None, None])):
        over = max(values[last], key=sizes.get)
        values["end"] = tuple(axis for axis in values[last] if axis != over)
        lines.append(f"    end = {ending.format(x=last, over=over)}")

    packed = {f"{name}_{axis}": f"{dtype}[{axis}]" for name, dtype in _PACKED.items() for axis in AXES}
    parameters += [f"{name}: {form}" for name, form in packed.items() if any(name in line for line in lines)]
    results = dict.fromkeys([list(values)[-1], *draw(st.lists(st.sampled_from(list(values)), max_size=2))])
    types = [f"f32[{', '.join(draw(st.permutations(values[name])))}]" if values[name] else "f32" for name in results]
    head = f"def f({', '.join(parameters)}, n: i32) -> {types[0] if len(types) == 1 else '(' + ', '.join(types) + ')'}:"
    axis_line = "axis " + ", ".join(f"{axis} = {size}" for axis, size in sizes.items())
    axis_line += "".join(f", {axis}_twin = {axis}, {axis}_top = ({axis} + 1) // 2" for axis in AXES)
    axis_line += ", half = 2, quarter = 4"
    options = {
        "tile": draw(
            st.dictionaries(st.sampled_from(AXES), st.integers(1, 4), min_size=draw(st.sampled_from([3, 3, 2, 0])))
        ),
        "buffers": draw(st.sampled_from([None, 1, 2, 3])),
        "donate": draw(st.sampled_from([(), ("x0",)])),
    }
    return Generated("\n".join([axis_line, _HELPERS, head, *lines, f"    return {', '.join(results)}", ""]), options)


@st.composite
def _pattern(draw, x, x_axes, y, y_axes):
    """The text of one more value, and its axes."""
    both = tuple(dict.fromkeys(x_axes + y_axes))
    kind = draw(
        st.sampled_from(
            [
                "weighted",
                "along",
                "across",
                "product",
                "binary",
                "unary",
                "gather",
                "scatter",
                "weighted",
                "weighted",
                "structured",
                "structured",
                "quantised",
                "quantised",
            ]
        )
    )
    if kind == "binary" or not x_axes:
        return draw(st.sampled_from(_BINARY)).format(x, y), both
    if kind == "unary":
        return draw(st.sampled_from(_UNARY)).format(x), x_axes

    over = tuple(draw(st.permutations(x_axes))[: draw(st.sampled_from([1, 1, 1, 2]))])
    mask = "(" + draw(st.sampled_from(_MASKS)).format(over[0], draw(st.sampled_from(x_axes))) + ")"
    fields = {"x": x, "over": f"({', '.join(over)},)", "mask": mask, "first": over[0]}
    if kind == "structured" and x_axes[1:]:
        t, d, *_ = draw(st.permutations(x_axes))
        ids, back = f"((index({t}) + n) // 2 * 3 % 4 - 1)", f"(index({t}) - index({t}_twin))"
        fields |= {"t": t, "d": d, "ids": ids, "back": back, "then": f"rename({x}, {t}, {t}_twin)"}
        fields |= {"other": f"rename({x}, {d}, {d}_twin)", "rest": f"({', '.join(a for a in x_axes if a != d)},)"}
        return draw(st.sampled_from(_STRUCTURED)).format(**fields), x_axes
    if kind == "quantised":
        return draw(st.sampled_from(_QUANTISED)).format(**fields), x_axes
    if kind == "gather":
        return f"Gather({x}, size({over[0]}) - index({over[0]}) - n % 3, over={over[0]})", x_axes
    if kind == "scatter":
        op, looped = draw(st.sampled_from(["add", "mul", "max", "min", "replace"])), [a for a in AXES if a != over[0]]
        position = f"(index({looped[0]}) * 2 + index({looped[1]}) + n) % (size({over[0]}) + 2) - 1"
        position = draw(st.sampled_from([position, f"n % (size({over[0]}) + 1)"]))
        updates = y if over[0] not in y_axes else f"mean({y}, over={over[0]})"
        return f"Scatter({op}, {x}, {position}, {updates}, over={over[0]})", x_axes
    if kind == "across":
        form = draw(st.sampled_from(_ACROSS))
        gone = over[:1] if "first" in form else over
        return form.format(**fields), tuple(axis for axis in x_axes if axis not in gone)
    along = draw(st.sampled_from(_ALONG)).format(**fields)
    if kind == "along":
        return along, x_axes
    left, kept = along if kind == "weighted" else x, tuple(axis for axis in both if axis not in over)
    if set(over) <= set(y_axes):
        return f"MM({left}, {y}, over={fields['over']})", kept
    return f"sum(({left}) * {y}, over={fields['over']})", kept
