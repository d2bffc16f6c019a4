"""The limit on memory that Linux's control groups put on this process, as in a container or under systemd or Slurm."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# By the controller that /proc/self/cgroup names, which in version 2 is none: where it is mounted, and the limit's file.
_HIERARCHIES = {"": ("/sys/fs/cgroup", "memory.max"), "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")}


def memory_limit_bytes(root: Path = Path("/")) -> int | None:
    """The least limit of the process's group and of all the groups above it. None if there is none."""
    texts = (_read(root / path.relative_to("/")).strip() for path in _limit_files(root))
    return min((int(text) for text in texts if text.isdecimal()), default=None)  # the others are absent, or "max"


def _limit_files(root: Path) -> Iterator[PurePosixPath]:
    groups: dict[str, PurePosixPath] = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    # A container may be given only its own part of a hierarchy, and still be told its group's whole path.
    mounts = (line.split(" ") for line in _read(root / "proc/self/mountinfo").splitlines())
    mounted_parts = {fields[4]: fields[3] for fields in mounts if len(fields) > 4}
    for controller, (mount, name) in _HIERARCHIES.items():
        group, part = groups.get(controller, PurePosixPath("/")), mounted_parts.get(mount, "/")
        inside = group.relative_to(part) if group.is_relative_to(part) else PurePosixPath()
        yield from (PurePosixPath(mount, each, name) for each in (inside, *inside.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
