"""A spatial chip, as data. Each section is a table of the chip's file, and each field a key."""

from __future__ import annotations

from dataclasses import dataclass

WORD_BYTES = 4


@dataclass(frozen=True)
class Grid:
    """Places for PCUs and PMUs, in a checkerboard. Address generators sit along the left and right edges."""

    rows: int
    columns: int


@dataclass(frozen=True)
class Pcu:
    count: int
    lanes: int
    stages: int
    vector_inputs: int
    vector_outputs: int
    reduction_stages: int  # to combine across the lanes
    function_stages: int  # for a division, or a function such as exp
    systolic: bool  # whether every stage of every lane can multiply and add 16-bit floats in a matrix product
    packs: bool = False  # whether a lane of a matrix product takes as many narrow elements as fill a word


@dataclass(frozen=True)
class Pmu:
    count: int
    banks: int  # each gives or takes one word a cycle
    bank_bytes: int
    vector_inputs: int
    vector_outputs: int

    @property
    def capacity_bytes(self) -> int:
        return self.banks * self.bank_bytes


@dataclass(frozen=True)
class Network:
    hop_cycles: int
    links: int  # statically routed streams from a switch to each neighbour
    link_words: int  # what one link carries in a cycle


@dataclass(frozen=True)
class Dram:
    channels: int
    capacity_bytes: int
    address_generators: int
    coalescing_units: int
    coalescing_window: int  # addresses of a gather among which a coalescing unit finds those of one burst
    burst_bytes: int
    row_bytes: int
    banks: int  # of one channel
    interleave_bytes: int  # consecutive bytes that stay in one channel
    read_queue_bursts: int  # requests among which a channel's controller may choose
    write_queue_bursts: int  # writes wait until there are this many, and then go together
    clock_ns: float  # the rest are in these clocks, under their data-sheet names
    burst_clocks: int  # for which a burst holds the data bus
    t_cl: int  # from a read to its data
    t_cwl: int  # from a write to its data
    t_rcd: int  # from opening a row to reading or writing it
    t_rp: int  # from closing a row to opening another in that bank
    t_ras: int  # from opening a row to closing it
    t_rrd: int  # between two openings in a channel
    t_faw: int  # the shortest time that holds four openings
    t_wr: int  # from the end of a write's data to closing its row
    t_rtp: int  # from a read to closing its row
    t_wtr: int  # from the end of a write's data to a read
    t_rtrs: int  # from the end of a read's data to the start of a write's
    t_rfc: int  # the length of a refresh
    t_refi: int  # from one refresh to the next

    @property
    def peak_bytes_per_second(self) -> float:
        return self.channels * self.burst_bytes * 1e9 / (self.burst_clocks * self.clock_ns)


@dataclass(frozen=True)
class Link:
    """Every socket reaches every other in one hop, and all that it sends shares one rate."""

    sockets: int
    gigabytes_per_second: float
    latency_cycles: int


@dataclass(frozen=True)
class Energy:
    flop_pj: float
    sram_word_pj: float
    dram_word_pj: float
    dram_row_pj: float = 0.0  # to open a row, and to close it again


@dataclass(frozen=True)
class Area:
    function_unit_mm2: float  # one stage of one lane of a PCU, with its registers
    pcu_input_mm2: float  # the queue of one lane of one vector input
    pcu_rest_mm2: float
    kibibyte_mm2: float  # of a PMU's scratchpad
    pmu_input_mm2: float  # the queue of one bank of one vector input
    pmu_rest_mm2: float
    link_word_mm2: float  # one word of one of a switch's links; each place of the grid has a switch
    channel_mm2: float  # a memory controller, with its share of the address generators and coalescing units


@dataclass(frozen=True)
class Chip:
    name: str
    clock_ghz: float
    launch_cycles: int
    grid: Grid
    pcu: Pcu
    pmu: Pmu
    network: Network
    dram: Dram
    link: Link
    energy: Energy
    area: Area | None = None

    @property
    def cycles_a_dram_clock(self) -> float:
        """With the time that is lost to refreshing spread over all of them."""
        return self.dram.clock_ns * self.clock_ghz / (1 - self.dram.t_rfc / self.dram.t_refi)

    @property
    def area_mm2(self) -> float | None:
        if (area := self.area) is None:
            return None
        pcu, pmu = self.pcu, self.pmu
        lane = pcu.stages * area.function_unit_mm2 + pcu.vector_inputs * area.pcu_input_mm2
        bank = pmu.bank_bytes / 1024 * area.kibibyte_mm2 + pmu.vector_inputs * area.pmu_input_mm2
        switch = self.network.links * self.network.link_words * area.link_word_mm2
        return (
            pcu.count * (pcu.lanes * lane + area.pcu_rest_mm2)
            + pmu.count * (pmu.banks * bank + area.pmu_rest_mm2)
            + self.grid.rows * self.grid.columns * switch
            + self.dram.channels * area.channel_mm2
        )
