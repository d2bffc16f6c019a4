from collections.abc import Callable, Mapping
from typing import Any

from headrace.plugin import Backend, Kernel, Tensor, register


@register
class Mine(Backend):
    name = "mine"
    capacity_bytes = 64 * 1024

    def prepare(self, kernel: Kernel) -> Callable[[Mapping[Tensor, Any]], None]:
        module: dict[str, Any] = {}
        exec(generate(kernel), module)
        return lambda memory: module["run"]({tensor.name: array for tensor, array in memory.items()})


def generate(kernel: Kernel) -> str:
    """Python that defines `run(memory)`. The memory has an array for the name of each tensor."""
    return "import numpy as np\nfrom headrace.plugin import meaning\n\ndef run(memory):\n    pass\n"
