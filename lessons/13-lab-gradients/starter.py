import dataclasses

from headrace.plugin import Const, Definition, Index, Nest, Options, Program, Target, Tensor, replaces


@replaces("grad")
def reverse(program: Program, target: Target, options: Options) -> Program:
    """The last inputs are the results' cotangents. The new results are the gradients of the other float inputs."""
    count, names = len(program.outputs), program.unused_names()
    inputs = [each for each in program.inputs[:-count] if each.dtype.is_float]
    backward: list[Definition] = []
    for each in inputs:  # so far, every gradient is 0
        gradient = Tensor(names.fresh(f"d_{each.name}"), each.dtype, each.axes)
        backward.append(Definition(gradient, _indices(each), Const(0.0)))
    nests = [Nest(each.tensor.name, (each,)) for each in backward]
    gradients = tuple(each.tensor for each in backward)
    return dataclasses.replace(program.with_body([*program.body, *nests]), outputs=gradients)


def _indices(tensor: Tensor) -> tuple[Index, ...]:
    """The usual index of each of its axes."""
    return tuple(Index(axis, 0) for axis in tensor.axes)
