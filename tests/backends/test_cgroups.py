"""The limit on memory of a container or a batch job, read from a stand-in for /proc and /sys."""

import headrace as hr
import pytest
from headrace.backends import memory
from headrace.backends.cgroups import memory_limit_bytes

V1, V2 = "sys/fs/cgroup/memory/{}/memory.limit_in_bytes".format, "sys/fs/cgroup/{}/memory.max".format
UNLIMITED = 2**63 - 4096  # as version 1 writes it
DOCKER_MOUNT = "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {V2(""): 500}, 500),
        ("0::/slurm/job/step", {V2("slurm"): 900, V2("slurm/job"): 300, V2("slurm/job/step"): "max"}, 300),
        ("0::/a/b:c", {V2("a"): 900, V2("a/b:c"): 700, V2("a/other"): 1}, 700),
        ("0::/a", {V2("a"): "max"}, None),
        ("5:cpu:/x\n4:memory:/a/b\n0::/", {V1(""): UNLIMITED, V1("a"): 200, V1("a/b"): 800, V1("x"): 1}, 200),
        ("4:hugetlb,memory:/a", {V1("a"): 200}, 200),
        ("4:memory:/docker/abc", {V1(""): 600, "proc/self/mountinfo": DOCKER_MOUNT}, 600),
        ("4:memory:/docker/abc/job", {V1(""): 600, V1("job"): 400, "proc/self/mountinfo": DOCKER_MOUNT}, 400),
        (None, {}, None),
    ],
)
def test_the_least_limit_of_all_ancestors(groups, files, expected, tmp_path):
    for name, contents in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    assert memory_limit_bytes(tmp_path) == expected


def test_a_run_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit_bytes", lambda: 1000)
    with pytest.raises(hr.Error, match=r"not enough memory .* and 0 are at hand"):
        hr.jit(hr.load("softmax"), backend="numpy").profile()
