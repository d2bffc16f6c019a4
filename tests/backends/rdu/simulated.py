"""What the tests of the emulator share."""

import headrace as hr


def timed(text, settings=None, chip="plasticine", entry=None, **options):
    function = hr.jit(hr.parse(text, entry=entry), "rdu", chip=hr.load_chip(chip, settings), **options)
    return function.profile(timing_only=True)


def rows(tree):
    """The nodes of a report's controller tree, by name."""
    return {tree["name"]: tree, **{name: row for child in tree["children"] for name, row in rows(child).items()}}


def tree_of(report):
    return rows(report.to_dict()["kernels"][0]["stages"])


def three_stages(kind, tiles, units):
    """Each stage takes a tile of 1,920 numbers, 120 vectors, through one PCU of 6 stages on each of its units."""
    return f"""hrir 1
program three after storage target rdu
axis n = {1920 * tiles}
output out: f32
kernel three:
  sequential:
    buffer result: f32 @pmu * 1
    {kind} n by 1920:
      state total: f32 @pmu = 0.0
      buffer x: f32[n] @pmu * 2
      buffer y: f32[n] @pmu * 2
      vector a @a * {units[0]}: x = to_f32(n)
      vector b @b * {units[1]}: y = x + 1.0
      vector c @c * {units[2]}: next total = total + reduce add(y over n)
    vector last @last: result = total
    copy store_out @store_out: store out: f32 = result
"""
