"""The table of tile settings, and the choice among them.

The defaults were chosen from the compiled code, and not from timings. On sm_90 a tile of at most
113 KiB lets two programs share a processor, so that one's epilogue overlaps the other's products.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from moe_torch.ops.tensors import power_of_two


class Machine(NamedTuple):
    arch: int | str  # 90 for sm_90, or a name such as "gfx942"
    processors: int


class Tile(NamedTuple):
    """A program computes ``m`` by ``n`` outputs, summing ``k`` terms a step."""

    m: int
    n: int
    k: int
    warps: int
    buffers: int  # Steps held in shared memory at once.
    registers: int | None = None  # A cap for each thread, so that two programs share a processor.
    persistent: bool = False  # A processor's one program takes tile after tile from a table.
    described: bool = False  # Weights and results move through tensor descriptors.
    paired: bool = False  # Packed weights are the left operand, and are decoded two at a time.
    unpacked: bool = False  # Packed weights go to scratch first, some experts at a time.

    def __str__(self) -> str:
        kinds = [kind for kind in self._fields[6:] if getattr(self, kind)]
        return ", ".join(
            [
                f"{self.m}x{self.n}x{self.k}",
                f"{self.warps} warps",
                f"{self.buffers} buffers",
                *kinds,
            ]
        )


class Family(NamedTuple):
    """Settings for 16-bit types. The first of a tuple is the default; tuning tries them all."""

    few: Tile  # Decoding: narrow tiles spread one expert's weights over many processors.
    some: tuple[Tile, ...]  # Fine-tuning, where reading the weights still takes the time.
    long: tuple[Tile, ...]  # Many rows, and a sum long enough to pay for a wide tile.
    short: tuple[Tile, ...]  # A short sum, whose stores must overlap another program's products.
    derivative: tuple[Tile, ...]  # A short sum before backward's heavy epilogue. All are as wide.
    exact: Tile  # fp32, with or without TF32.
    pairs: Mapping[str, tuple[Tile, ...]]  # For packed weights, by load. A load's are as wide.
    fp8: Tile = Tile(128, 128, 128, 8, 3)  # Its n and k are those of a block of weights.


_WIDE, _SQUARE = Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 4, 3)
_PAIRED = Tile(128, 128, 64, 8, 3, 128)
_SHORT = Tile(64, 128, 64, 4, 4)
_DEEP = Tile(128, 128, 64, 8, 4)
_PERSISTENT = _WIDE._replace(persistent=True, described=True)
_DESCRIBED = _PAIRED._replace(described=True)
# A weight is decoded once for each tile of rows, so these are tall.
_TALL, _HALF_TALL = Tile(256, 128, 64, 8, 4), Tile(128, 128, 128, 8, 3)
_SMALLER_PAIRS = {
    "few": (Tile(16, 64, 128, 4, 4),),
    "some": (Tile(64, 128, 64, 4, 3), Tile(32, 128, 64, 4, 4)),
    "many": (Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 3)),
    "most": (Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 3)),
}

FAMILIES = {
    # 227 KiB of shared memory: H100, H200, B200.
    "hopper": Family(
        few=Tile(16, 64, 128, 4, 4),
        some=(
            _SHORT,
            Tile(32, 128, 128, 4, 3),
            Tile(64, 128, 128, 4, 3),
            _SQUARE,
            _SHORT._replace(described=True),
        ),
        long=(_WIDE, _SQUARE, _PAIRED, _PERSISTENT, _WIDE._replace(described=True)),
        short=(_PAIRED, _SQUARE, _WIDE, _PERSISTENT, _DESCRIBED),
        derivative=(
            _PAIRED,
            _SQUARE,
            _DEEP,
            _DEEP._replace(persistent=True, described=True),
            _DESCRIBED,
        ),
        exact=Tile(64, 64, 32, 4, 3),
        pairs={
            "few": (Tile(16, 64, 256, 4, 4),),
            "some": (Tile(64, 128, 128, 8, 4), Tile(32, 128, 128, 8, 4), Tile(64, 128, 64, 4, 4)),
            "many": (_HALF_TALL, _TALL, Tile(64, 128, 128, 8, 4), Tile(128, 128, 64, 8, 4)),
            "most": (_TALL, _TALL._replace(k=128, buffers=3), _HALF_TALL, Tile(128, 128, 64, 8, 4)),
        },
    ),
    # 163 KiB: A100.
    "ampere": Family(
        few=Tile(16, 64, 128, 4, 4),
        some=(Tile(64, 128, 64, 4, 3), Tile(32, 128, 64, 4, 4)),
        long=(Tile(128, 128, 32, 4, 4), Tile(128, 128, 64, 8, 3)),
        short=(Tile(128, 128, 32, 4, 4), Tile(128, 128, 64, 8, 3)),
        derivative=(Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 3)),
        exact=Tile(64, 64, 32, 4, 3),
        pairs=_SMALLER_PAIRS,
    ),
    # 99 KiB: every other NVIDIA GPU from sm_86 on.
    "compact": Family(
        few=Tile(16, 64, 128, 4, 3),
        some=(Tile(64, 128, 64, 4, 3), Tile(32, 128, 64, 4, 4)),
        long=(Tile(128, 128, 32, 8, 4), Tile(128, 64, 64, 4, 3)),
        short=(Tile(128, 128, 32, 8, 4), Tile(128, 64, 64, 4, 3)),
        derivative=(Tile(128, 64, 64, 4, 3),),
        exact=Tile(64, 64, 32, 4, 3),
        pairs=_SMALLER_PAIRS,
    ),
    # 64 KiB, and warps of 64 threads: AMD Instinct.
    "cdna": Family(
        few=Tile(16, 64, 128, 4, 2),
        some=(Tile(64, 128, 64, 4, 2), Tile(32, 128, 64, 4, 2)),
        long=(Tile(128, 128, 64, 4, 2), Tile(128, 256, 32, 8, 2)),
        short=(Tile(128, 128, 64, 4, 2),),
        derivative=(Tile(128, 128, 64, 8, 2),),
        exact=Tile(64, 64, 32, 4, 2),
        pairs={},  # It has no arithmetic on pairs of bf16.
    ),
}

# Classes of the mean rows for an expert. They lie far apart, so a token count rarely crosses one.
FEW_ROWS, SOME_ROWS, MANY_ROWS = 16, 64, 256
Load = Literal["few", "some", "many", "most"]
ROWS_OF = {"some": "16 to 64", "many": "64 to 256", "most": "256 or more"}
# This is spelt out, as its default depends on Triton's version.
COMPILER_OPTIONS = {"enable_fp_fusion": True}
LONG_SUM = 512  # From this many terms on, a wide tile pays for its stores.


def load_of(mean_rows: float) -> Load:
    if mean_rows <= SOME_ROWS:
        return "few" if mean_rows < FEW_ROWS else "some"
    return "many" if mean_rows < MANY_ROWS else "most"


def family(arch: int | str) -> Family:
    if isinstance(arch, str):
        return FAMILIES["cdna"]
    names = {80: "ampere", 90: "hopper", 100: "hopper", 103: "hopper"}
    return FAMILIES[names.get(arch, "compact")]


def row_tiles(
    arch: int | str, itemsize: int, load: Load, width: int, depth: int, derivative: bool = False
) -> tuple[Tile, ...]:
    """Candidates for ``[rows, depth] @ [depth, width]`` in each expert."""
    table = family(arch)
    tiles: tuple[Tile, ...]
    if itemsize == 1:
        few = table.fp8._replace(m=16 if load == "few" else 64, warps=4)
        tiles = (few,) if load in ("few", "some") else (table.fp8, few)
    elif itemsize == 4:
        tiles = (table.exact._replace(m=16) if load == "few" else table.exact,)
    elif load in ("few", "some"):
        tiles = (table.few,) if load == "few" else table.some
    else:
        tiles = table.derivative if derivative else table.long if depth > LONG_SUM else table.short
        if load == "many":  # Half of a tall tile would often be padding.
            low = table.some[0]._replace(n=tiles[0].n) if derivative else table.some[0]
            tiles = (*(tile for tile in tiles if not tile.persistent), low)
    return _fitted(tiles, None, width, depth)


def for_unpacking(
    arch: int | str, load: Load, dense: tuple[Tile, ...], pairs: bool, width: int, depth: int
) -> tuple[Tile, ...]:
    """Candidates for packed weights, in place of the ``dense`` ones.

    Unless the weights can be decoded in ``pairs``, the dense tiles do that with more registers.
    """
    if pairs and load in family(arch).pairs:
        tiles = tuple(
            t._replace(paired=True) for t in _fitted(family(arch).pairs[load], None, width, depth)
        )
    else:
        tall = (t._replace(m=t.n, n=t.m) if t.n > 128 else t for t in _plain(dense))
        tiles = tuple(
            t._replace(registers=None, warps=8 if t.m * t.n >= 128 * 128 else t.warps) for t in tall
        )
    scratch = [dense[0]._replace(unpacked=True)] if load in ("many", "most") else []
    return tuple(dict.fromkeys([*tiles, *scratch]))


def as_wide(tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """All as wide as the first, since a row's partial sums are counted before a tile is chosen."""
    first = tiles[0]
    return tuple(t if t.n == first.n else t._replace(n=first.n, warps=first.warps) for t in tiles)


def for_adapter(arch: int | str, tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """Make room for the adapter's product, in sm_80's registers and in shared memory."""
    wider = (t._replace(warps=8) if arch == 80 and t.m * t.n >= 128 * 128 else t for t in tiles)
    return tuple(t._replace(buffers=2) if t.m * t.k >= 256 * 128 else t for t in wider)


def for_interleaving(tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """Parting gate from up takes shared memory, which a wide persistent tile has filled."""
    return tuple(t._replace(buffers=3) if t.persistent and t.n > 128 else t for t in tiles)


def without_descriptors(tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    return tuple(dict.fromkeys(tile._replace(described=False) for tile in tiles))


def outer_tiles(
    arch: int | str, itemsize: int, load: Load, is_long: bool, height: int, width: int
) -> tuple[Tile, ...]:
    """Candidates for ``[height, rows] @ [rows, width]`` in each expert."""
    table = family(arch)
    tiles = (table.exact,) if itemsize == 4 else table.long if is_long else table.short
    if itemsize < 4 and load in ("some", "many"):  # A sum over so few rows is mostly padding.
        tiles = (*_plain(tiles), tiles[0]._replace(k=32), Tile(64, 128, 32, 4, 2))
    return _fitted(_plain(tiles)[: 1 if load == "few" else None], height, width, None)


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


def _plain(tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    return tuple(tile for tile in tiles if not (tile.persistent or tile.described))


def _fitted(tiles: tuple[Tile, ...], *sizes: int | None) -> tuple[Tile, ...]:
    """Shrink tiles to narrow matrices, such as an adapter's, down to a tensor core's least."""
    fitted = []
    for tile in tiles:
        m, n, k = (
            block if size is None else min(block, max(power_of_two(size), 16))
            for block, size in zip(tile[:3], sizes, strict=True)
        )
        if m * n < min(tile.m * tile.n, 128 * 128):
            tile = tile._replace(warps=4, registers=None)
        fitted.append(tile._replace(m=m, n=n, k=k))
    return tuple(dict.fromkeys(fitted))
