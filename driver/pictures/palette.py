"""The colours of all pictures, so that one thing looks the same in each."""

from ...ir.schedule import Engine

INK = "#1f2933"
FAINT = "#616e7c"
LINE = "#9aa5b1"
UNUSED = "#eceff3"
PAPER = "#ffffff"

OFF_CHIP = "#d1442f"
OFF_CHIP_FILL = "#fdeae6"
RESIDENT = "#188a5a"
KERNEL = "#4a6fa5"
KERNEL_FILL = "#f3f7fc"
SPATIAL_FILL = "#f6fbf8"
LOOP = "#7b52ab"
LOOP_FILL = "#f1ebf8"

ENGINES = {Engine.COPY: "#e69f00", Engine.MATRIX: "#2f74c0", Engine.VECTOR: "#2a9d8f", Engine.LINK: "#9c1f5c"}
ENGINE_FILLS = {Engine.COPY: "#fde9bd", Engine.MATRIX: "#c9def6", Engine.VECTOR: "#c8ebe4", Engine.LINK: "#f6d3e4"}

# For things that only need telling apart. Neighbours in the list differ most.
SERIES = (
    "#e69f00", "#2f74c0", "#2a9d8f", "#d1442f", "#7b52ab", "#8c6239", "#e377c2", "#7fb800",
    "#56c1e9", "#1b3a6b", "#f28e6b", "#0b5d3b", "#b5a300", "#9c1f5c", "#8793a1", "#b9a0e8",
)  # fmt: skip
