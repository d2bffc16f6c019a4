from headrace.plugin import Definition, Nest, Options, Program, Target, Tensor, regroup, replaces

SHORT = 128  # an axis up to this size fits in one tile, and needs no loop


@replaces("fuse")
def fuse(program: Program, target: Target, options: Options) -> Program:
    return regroup(program, _fused)


def _fused(definitions: list[Definition], needed: set[Tensor]) -> list[Nest]:
    """The definitions come producers first. Those of the `needed` tensors must still be there afterwards."""
    return [Nest(each.tensor.name, (each,)) for each in definitions]
