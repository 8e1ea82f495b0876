"""The CPU that code is generated for, and the register block that suits it."""

from functools import cache
from typing import NamedTuple


class Unit(NamedTuple):
    """What multiplies a kernel's matrices. `units` chooses it."""

    name: str = "vector"  # or a matrix unit: "amx" or "avx512-bf16"
    terms: int = 1  # on a matrix unit, the bfloat16s whose sum stands for each factor
    in_software: bool = False


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    # A product keeps vectors * columns sums in registers, beside the vectors and one broadcast.
    vectors: int
    columns: int
    unit: Unit = Unit()

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // (8 if dtype == "float64" else 4)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


def target_for(triple: str, cpu: str, features: str) -> Target:
    plain = Target(triple, cpu, features, vector_bytes=16, vectors=2, columns=4)
    if plain.has("avx512f"):
        return plain._replace(vector_bytes=64, vectors=4, columns=4)
    if plain.has("avx2") and plain.has("fma"):
        return plain._replace(vector_bytes=32, vectors=2, columns=6)
    return plain._replace(vectors=4) if plain.is_arm else plain


@cache
def host() -> Target:
    """This imports llvmlite."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask on every system; the CPU's name then implies them
        features = ""
    return target_for(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
