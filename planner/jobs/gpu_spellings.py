"""Finds the GPU type that a word in an sbatch script means."""

from core.imports.formats import plain
from core.imports.report import Report
from fleet.importers.names import GpuNames
from fleet.models import GpuType, Pool


class GpuSpellings:
    def __init__(self) -> None:
        self._names = GpuNames(Report("sbatch"))
        self._pools = list(Pool.objects.filter(purchase="own").select_related("gpu_type"))

    def type_of(self, word: str) -> GpuType | None:
        """By a pool's name for its GPUs, or as in imported files: `nvidia_a100-sxm4-80gb` is A100."""
        if not plain(word):
            return None
        selected = (pool.gpu_type for pool in self._pools if plain(pool.selector) == plain(word))
        found = next(selected, None) or self._names.gpu_type(word)
        return found if found.pk else None

    def is_gpu_name(self, word: str) -> bool:
        return self.type_of(word) is not None

    def type_in_partition(self, name: str) -> GpuType | None:
        types = {pool.gpu_type for pool in self._pools if pool.partition == name}
        return types.pop() if len(types) == 1 else self.type_of(name)
