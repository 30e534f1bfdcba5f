"""How much a cache may hold."""

import contextlib
import shutil
from pathlib import Path

from epochwise.cache.store.pack import Totals

_MB = 2**20
_CGROUP = Path("/sys/fs/cgroup")
_PROC = Path("/proc")


class OverBudget(Exception):
    """The cache admits nothing more. The message holds the remedy."""


class Budget:
    """Decides whether an entry is admitted.

    A full cache evicts nothing, as under a fresh shuffle that gains no hits.
    """

    def __init__(self, folder: str, max_bytes: int | None, *, in_memory: bool) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._in_memory = in_memory
        self._checked_until = 0

    def admit(self, used: int, size: int) -> None:
        if self._max_bytes is not None and used + size > self._max_bytes:
            raise OverBudget(
                f"it has reached its budget of {self._max_bytes:,} bytes. Raise SharedCache(max_bytes=...)"
            )
        if self._checked_until - _MB <= used + size < self._checked_until:
            return  # The machine is checked once for each megabyte, and not for each small entry.
        if self._in_memory:
            self._check_memory(used, size)
        elif shutil.disk_usage(self._folder).free - size < 16 * _MB:
            raise OverBudget("its disk is full. Free some space, or choose another SharedCache(directory=...)")
        self._checked_until = used + size + _MB

    def _check_memory(self, used: int, size: int) -> None:
        shared = shutil.disk_usage(self._folder)
        # DataLoader's workers hand over their batches through the same file system, and die if it is full.
        reserve = max(shared.total // 4, min(shared.total * 3 // 4, 1024 * _MB))
        if shared.free - size < reserve:
            raise OverBudget(
                f"shared memory (/dev/shm, {shared.total // _MB} MB) has only the room left that DataLoader needs. "
                "Enlarge it (docker run --shm-size=...)"
            )
        available = available_memory()
        if available is None:
            return
        # By default the cache takes half of the memory that would be free without it. With `max_bytes`, it may take
        # nearly all.
        floor = 256 * _MB if self._max_bytes is not None else max(used + size, 256 * _MB)
        if available - size < floor:
            raise OverBudget(
                "it has taken its share of the free memory. Give the job more, or set SharedCache(max_bytes=...)"
            )


def room_for_all(held: Totals, refused: int, expected: int) -> str:
    """What a full cache in memory holds, and what would hold the rest. `refused` is the size of one more entry."""
    each = (held.bytes + refused) / (held.entries + 1)
    needed = each * expected
    if expected > held.entries:
        text = (
            f"It holds {held.entries:,} of {expected:,} records in {amount(held.bytes)}. All would take about "
            f"{amount(needed)}, which is {amount(needed - held.bytes)} more."
        )
    else:  # A stream has no length.
        text = (
            f"It holds {held.entries:,} records in {amount(held.bytes)}, and each one more takes about {amount(each)}."
        )
    folder, free = "/a/folder/on/a/larger/disk", ""
    with contextlib.suppress(OSError):
        if (room := shutil.disk_usage(Path.cwd()).free) > max(needed, held.bytes + refused):
            folder, free = str(Path.cwd() / "cache"), f", where {amount(room)} are free"
    return f"{text} To keep them all on disk, pass cache=epochwise.SharedCache(directory={folder!r}){free}"


def amount(size: float) -> str:
    unit, name = next(((unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB")) if size >= unit), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"


def available_memory(proc: Path = _PROC, cgroups: Path = _CGROUP) -> int | None:
    """Bytes that this process can still take, under the machine's limit and those of its cgroups."""
    limits = list(_cgroup_headrooms(proc, cgroups))
    if (kilobytes := _field(proc / "meminfo", "MemAvailable:")) is not None:
        limits.append(kilobytes * 1024)
    return min(limits, default=None)


def _cgroup_headrooms(proc: Path, cgroups: Path) -> list[int]:
    headrooms = []
    names: tuple[str, ...]  # of the usage, of the prefix in memory.stat, and of the limits
    for line in _text(proc / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            root, names = cgroups, ("memory.current", "", "memory.max", "memory.high")
        elif "memory" in controllers.split(","):
            root, names = cgroups / "memory", ("memory.usage_in_bytes", "total_", "memory.limit_in_bytes")
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / each for each in (relative, *relative.parents)):
            usage, *limits = (_text(folder / name).strip() for name in (names[0], *names[2:]))
            limit = min(map(int, filter(str.isdigit, limits)), default=None)
            if limit is not None and usage.isdigit():
                # The page cache of files counts as used, but the kernel gives it up on demand.
                files = (_field(folder / "memory.stat", names[1] + kind) for kind in ("active_file", "inactive_file"))
                headrooms.append(limit - int(usage) + sum(each or 0 for each in files))
    return headrooms


def _field(path: Path, name: str) -> int | None:
    rows = (line.split() for line in _text(path).splitlines())
    return next((int(row[1]) for row in rows if row and row[0] == name), None)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
