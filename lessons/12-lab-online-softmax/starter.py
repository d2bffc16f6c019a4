from headrace.plugin import Kernel, Nest, Options, Program, Target, as_text, inlined, map_nests, replaces

Tiles = dict[str, int]  # by the names of the axes


@replaces("tile")
def online(program: Program, target: Target, options: Options) -> Program:
    return map_nests(program, lambda nest: _in_one_sweep(nest, target, dict(options.tile)))


def _in_one_sweep(nest: Nest, target: Target, given: Tiles) -> Kernel | None:
    """A kernel in which a maximum and the sums that need it share one loop. None, if the rule does not hold."""
    result, *others = inlined(nest)
    if others:
        return None
    print(as_text(result.body))  # to see what you are given; take this out
    return None
