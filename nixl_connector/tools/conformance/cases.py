"""What is checked. Within a section, cases with the same side share its engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from nixl_connector.config import TransferPath
from nixl_connector.testing.model_less.records import Spec
from nixl_connector.testing.shapes import LAYOUTS, Attention, Deployment, Layer, Recurrent, build
from nixl_connector.values import MIB

LOAD_TIMEOUT_S = 20


@dataclass(frozen=True, slots=True)
class Side:
    layers: tuple[Layer, ...]
    deployment: Deployment
    checkpoint: str = "base"
    verify: bool = False
    lookahead_tokens: int = 0
    convertible: bool = False  # Its packed pages can also be cut by token.
    scattered: bool = True
    staging_bytes: int = MIB  # Slots of 64 KiB, so that even a short load takes several parts.

    def spec(self, path: TransferPath, *, receives: bool) -> Spec:
        ranks = build(self.layers, self.deployment)
        if self.convertible:
            finer = build(self.layers, replace(self.deployment, packed=False))
            ranks = tuple(replace(r, fine_fields=f.fields) for r, f in zip(ranks, finer, strict=True))
        config = {
            "transfer_path": path.value,
            "verify": self.verify,
            "staging_bytes": self.staging_bytes,
            "kv_load_timeout": LOAD_TIMEOUT_S,
        }
        fingerprint = {"checkpoint": self.checkpoint}
        return Spec(ranks, receives, config, fingerprint, self.lookahead_tokens, self.scattered)


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    source: Side
    target: Side
    tokens: int = 150  # Of the prompt. It ends inside a block of any size.
    local_tokens: int = 0  # The target has these already.
    added_tokens: int = 0  # To the prompt, between the legs.
    chunk_tokens: int = 0  # The load starts with the prefill, which goes a chunk at a time.
    first_layers: tuple[str, ...] = ()  # They must arrive before a chunk's other layers are computed.
    replicas: int = 1  # Of each side. Every source serves every target at once, under one request id.
    refusal: tuple[str, object, object] | None = None  # The field, and its value on each side.

    @property
    def loaded_tokens(self) -> int:
        return self.tokens - max(1, self.source.lookahead_tokens) - self.local_tokens


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    cases: Sequence[Case]


def _side(layers: Sequence[Layer], **deployment: Any) -> Side:
    return Side(tuple(layers), Deployment(**deployment))


def _cross(sides: Mapping[str, Side], **options: Any) -> list[Case]:
    """Each side to each, itself included."""
    return [Case(f"{a} to {b}", sides[a], sides[b], **options) for a, b in product(sides, sides)]


def _varied(layers: Sequence[Layer], **changes: Any) -> dict[str, Side]:
    """Three engines that differ in parallelism, block size and layout at once."""
    sides = {
        "TP 1": _side(layers),
        "TP 2, blocks of 32, BLHNC": _side(layers, tp=2, block_tokens=32, layout="BLHNC"),
        "TP 4, blocks of 8, LHBNC": _side(layers, tp=4, block_tokens=8, layout="LHBNC"),
    }
    return {name: replace(side, **changes) for name, side in sides.items()}


def _named(prefix: str, cases: Sequence[Case]) -> list[Case]:
    return [replace(case, name=f"{prefix}: {case.name}") for case in cases]


_PLAIN = (Attention(),) * 4
_MLA = (Attention(heads=1, head_bytes=1152),) * 4
_WINDOWED = (Attention(window_tokens=40), Attention()) * 2
_MAMBA2 = (Recurrent(), Recurrent(), Attention())
_DELTA_NET = (Recurrent(heads=8, groups=4, head_channels=16, state_bytes=1024), Attention(heads=2))
_SPARSE = (
    Attention(heads=1, head_bytes=656, format="fp8_ds_mla"),
    Attention(heads=1, head_bytes=132, format="indexer"),
    Attention(heads=1, head_bytes=584, cell_tokens=4),
)
_SHARING = (Attention(), Attention(window_tokens=40), Attention(head_bytes=0), Attention(head_bytes=0))
_FP8 = (Attention(head_bytes=32, format="fp8_e4m3", scale_bytes=4),) * 3
_DRAFTED = (*_PLAIN, Attention(heads=4, head_bytes=32))
_HYBRID = (Attention(), Attention(window_tokens=40), Recurrent())


def _pipelines() -> list[Case]:
    layers = _WINDOWED + _MAMBA2
    return _cross(
        {
            "PP 1": _side(layers),
            "PP 2": _side(layers, pp_cuts=(4,)),
            "PP 3 uneven, TP 2": _side(layers, pp_cuts=(1, 6), tp=2),
        }
    )


def _contexts() -> list[Case]:
    layers = (Attention(heads=2), Attention(heads=1, head_bytes=1152))
    return _cross(
        {
            "TP 1": _side(layers),
            "TP 4, DCP 2": _side(layers, tp=4, dcp=2),
            "TP 8, DCP 4, interleave 8": _side(layers, tp=8, dcp=4, interleave_tokens=8),
        }
    )


def _blocks() -> list[Case]:
    sides = {str(tokens): _side(_PLAIN, block_tokens=tokens) for tokens in (16, 32, 64)}
    for tokens, kernel in ((48, 16), (128, 32)):
        sides[f"{tokens} in kernel blocks of {kernel}"] = _side(
            _PLAIN, block_tokens=tokens, kernel_block_tokens=kernel
        )
    return _cross(sides)


def _layouts() -> list[Case]:
    sides = {layout: _side(_PLAIN, layout=layout) for layout in LAYOUTS}
    return _cross(sides | {"a region per layer": _side(_PLAIN, region_per_layer=True)})


def _packed(tp: int, block_tokens: int) -> Side:
    return _side(_PLAIN, tp=tp, block_tokens=block_tokens, packed=True, layout="LBHNC")


def _pages() -> list[Case]:
    shapes = ((1, 32), (2, 32), (1, 64))
    return _cross({f"TP {tp}, blocks of {n}": replace(_packed(tp, n), convertible=True) for tp, n in shapes})


def _states() -> list[Case]:
    mamba2 = {
        "TP 1": _side(_MAMBA2),
        "TP 2, DS": _side(_MAMBA2, tp=2, conv_layout="DS"),
        "TP 4, BLHNC": _side(_MAMBA2, tp=4, layout="BLHNC"),
    }
    delta_net = {f"TP {tp}": _side(_DELTA_NET, tp=tp) for tp in (1, 2)}
    return _named("Mamba2", _cross(mamba2)) + _named("gated delta net", _cross(delta_net))


def _drafts() -> list[Case]:
    sides = {f"TP {tp}": replace(_side(_DRAFTED, tp=tp), lookahead_tokens=2) for tp in (1, 2)}
    undrafted = replace(sides["TP 1"], layers=_PLAIN)
    return [*_cross(sides), Case("only the sender has a drafter", sides["TP 2"], undrafted)]


def _prefixes() -> list[Case]:
    sides = _varied(_WINDOWED)
    plain = {name: replace(side, layers=_PLAIN) for name, side in list(sides.items())[:2]}
    return [
        *_named("a hit before the window", _cross(sides, local_tokens=64)),
        *_named("a hit into the window", _cross(sides, local_tokens=128)),
        *_named("a prompt that goes on", _cross(plain, local_tokens=32, added_tokens=70)),
    ]


def _by_layer() -> list[Case]:
    layers = (*_WINDOWED, Recurrent(), Attention())
    sides = _varied(layers) | {"PP 2, TP 2": _side(layers, pp_cuts=(2,), tp=2)}
    return _cross(sides, chunk_tokens=96, first_layers=("layers.0.kv", "layers.1.kv", "layers.5.kv"))


def _refusals() -> list[Case]:
    def of(layer: Layer) -> Side:
        return _side([layer])

    plain = of(Attention())
    pairs: list[tuple[Side, Side, str, object, object]] = [
        (replace(plain, checkpoint="tuned"), plain, "checkpoint", "tuned", "base"),
        (of(Attention(format="fp8_e4m3")), plain, "format", "fp8_e4m3", "bfloat16"),
        (of(Attention(heads=4)), plain, "total_heads", 4, 8),
        (of(Attention(head_bytes=128)), plain, "row_bytes", 128, 64),
        (plain, of(Attention(scale_bytes=4)), "layers.0.scales", "absent", "present"),
        (of(Attention(window_tokens=32)), of(Attention(window_tokens=64)), "window_tokens", 32, 64),
        (of(Recurrent(conv_rows=5)), of(Recurrent()), "rows", 5, 3),
        (_packed(1, 32), _packed(1, 64), "tokens_packed_together", 32, 64),
    ]
    return [Case(field, source, target, refusal=(field, a, b)) for source, target, field, a, b in pairs]


def _volumes() -> list[Case]:
    """32 MiB a load, in slots of the size that real engines have."""
    layers = (Attention(head_bytes=512),) * 4
    whole = replace(_side(layers, num_blocks=260), staging_bytes=128 * MIB, scattered=False)
    halves = replace(_side(layers, num_blocks=260, tp=2), staging_bytes=128 * MIB)
    return [
        Case("adjacent blocks", whole, whole, tokens=2049),
        Case("to scattered blocks, TP 2", whole, halves, tokens=2049),
    ]


SECTIONS = {
    "tp": Section(
        "Tensor parallel 1 to 16, 8 KV heads",
        _cross({f"TP {tp}": _side(_PLAIN, tp=tp) for tp in (1, 2, 4, 8, 16)}),
    ),
    "pp": Section("Pipeline parallel", _pipelines()),
    "dcp": Section("Decode context parallel", _contexts()),
    "dp": Section(
        "Data parallel, colliding ids", [Case("DP 3 to DP 3", _side(_PLAIN), _side(_PLAIN), replicas=3)]
    ),
    "blocks": Section("Block and kernel block sizes", _blocks()),
    "layouts": Section("Memory layouts", _layouts()),
    "pages": Section("Packed CPU pages", _pages()),
    "window": Section(
        "Sliding window", _cross(_varied(_WINDOWED) | {"no hybrid manager": _side(_WINDOWED, hybrid=False)})
    ),
    "mla": Section("MLA", _cross(_varied(_MLA))),
    "state": Section("Mamba2 and gated delta net", _states()),
    "sparse": Section("Indexer and compressed caches", _cross(_varied(_SPARSE))),
    "sharing": Section("KV-sharing layers", _cross({f"TP {tp}": _side(_SHARING, tp=tp) for tp in (1, 2)})),
    "fp8": Section("fp8 with scales", _cross(_varied(_FP8))),
    "draft": Section("Draft layers", _drafts()),
    "verify": Section("Checksums (verify)", _cross(_varied(_HYBRID, verify=True))),
    "streaming": Section("Streaming, chunk by chunk", _cross(_varied(_HYBRID), chunk_tokens=40)),
    "layers": Section("Streaming, layer by layer", _by_layer()),
    "prefix": Section("Prefix hits", _prefixes()),
    "refusals": Section("Refusals", _refusals()),
    "volume": Section("Long prompts", _volumes()),
}
