from headrace.plugin import Definition, Kernel, Nest, Options, Program, Target, inlined, map_nests, replaces

START_BYTES = 256  # what starting a transfer costs, as so many more bytes
Tiles = dict[str, int]  # by the names of the axes


@replaces("tile")
def tile(program: Program, target: Target, options: Options) -> Program:
    return map_nests(program, lambda nest: _tiled(nest, target, dict(options.tile)))


def _tiled(nest: Nest, target: Target, given: Tiles) -> Kernel | None:
    """Chooses the tiles, but for those `given` by the user. None leaves the nest to the next pass."""
    result, *others = inlined(nest)
    if others:
        return None
    return _kernel(nest.name, result, given, target)


def _kernel(name: str, result: Definition, tiles: Tiles, target: Target) -> Kernel | None:
    """The loops that compute `result.body` at all `result.indices`, and store it in `result.tensor`."""
    return None
