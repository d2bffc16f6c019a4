"""The fields of a report and the rows of a comparison. A later version may have more of both."""

REPORT = """backend device fuse pipeline loop_kernels remarks kernel_calls device_launches dram_bytes flops
temporary_bytes seconds compile_seconds cycles energy_joules error kernels devices collectives"""
KERNEL = "name lines emitter tiles dram_bytes flops"
SIMULATED_KERNEL = "cycles calls units copies bottleneck dram_utilisation row_hit_rate stages"
STAGE = "name kind firings busy_cycles starved_cycles blocked_cycles units children"
COLLECTIVE = "name kind line devices calls link_bytes cycles hidden"

VARIANTS = [(False, False), (True, False), (True, True)]  # `fuse` and `pipeline`


def assert_has_every_field(report):
    """Takes a report as JSON has it."""
    assert set(REPORT.split()) <= set(report)
    assert report["kernels"] and all(isinstance(remark, str) for remark in report["remarks"])
    for kernel in report["kernels"]:
        assert all(kernel[field] is not None for field in KERNEL.split())
        assert all((kernel[field] is not None) == (report["backend"] == "rdu") for field in SIMULATED_KERNEL.split())
        nodes = [kernel["stages"]] if kernel["stages"] else []
        for node in nodes:
            assert set(STAGE.split()) <= set(node)
            nodes.extend(node["children"])
    assert all(set(COLLECTIVE.split()) <= set(each) for each in report["collectives"])


def assert_has_in_order(rows, wanted):
    remaining = iter(rows)
    assert all(row in remaining for row in wanted), rows
