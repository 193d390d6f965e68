"""Whether an engine's pad id is safe."""

from dataclasses import dataclass

from octavo import CacheLayout
from octavo.audit._report import Verdict


@dataclass(frozen=True)
class Overwritten:
    kv_block: int
    first_token: int
    last_token: int


@dataclass(frozen=True)
class LayoutReport:
    verdict: Verdict
    detail: str
    right_pad_block: int | None = None
    kernel_blocks: int | None = None
    overwrites: Overwritten | None = None


def audit_layout(layout: CacheLayout, pad: int) -> LayoutReport:
    verdict, overwrites = Verdict.FAULT, None
    if pad < 0:
        verdict = Verdict.UNKNOWN
        detail = "is negative, which is safe only if the kernel skips it; try `octavo audit kernel`"
    elif pad < layout.live_blocks:
        block, part = divmod(pad, layout.split)
        first = part * layout.kernel_block_size
        overwrites = Overwritten(block, first, first + layout.kernel_block_size - 1)
        detail = (
            f"is live: padding overwrites tokens {first} to {overwrites.last_token} "
            f"of KV block {block}"
        )
    elif pad >= layout.kernel_blocks:
        detail = "lies past the end of the cache: padding is written out of bounds"
    else:
        verdict = Verdict.SAFE
        detail = f"lies after the live kernel blocks, 0 to {layout.live_blocks - 1}"
    advice = "" if verdict is Verdict.SAFE else f" The right pad block is {layout.pad_block}."
    detail = (
        f"pad block {pad} {detail}.{advice} The cache needs {layout.kernel_blocks} kernel blocks."
    )
    return LayoutReport(verdict, detail, layout.pad_block, layout.kernel_blocks, overwrites)
