"""Codecs by name. A new one is a file here, a row below, and a row in the codec tests."""

from paceline.codecs.base import Codec
from paceline.codecs.collective import Factors, PowerSGD
from paceline.codecs.dgc import DGC
from paceline.codecs.fixed import Fixed
from paceline.codecs.half import BF16, FP16
from paceline.codecs.onebit import OneBit
from paceline.codecs.quantize import Quantize
from paceline.codecs.threshold import Strom, Threshold
from paceline.codecs.topk import TopK
from paceline.coordinator import spec

_KINDS: tuple[type[Codec], ...] = (
    FP16,
    BF16,
    Fixed,
    Quantize,
    OneBit,
    Threshold,
    TopK,
    Strom,
    DGC,
    PowerSGD,
    Factors,
)
CODECS = {kind.name: kind for kind in _KINDS}


def as_codec(value: str | Codec | None) -> Codec | None:
    if value is None or value == "none":
        return None
    return spec.resolve(value, CODECS, "codec", "'fp16' or paceline.TopK(ratio=0.01)")
