"""What the planner may choose, and what it knows of a script. Times are seconds on this machine."""

from bisect import bisect_left

from msgspec import Struct

from paceline.codecs import CODECS, as_codec
from paceline.codecs.collective import Factors
from paceline.coordinator.exchange_time import Traffic
from paceline.coordinator.messages import ExchangeName
from paceline.strategies import Sync, as_strategy


class Choice(Struct, frozen=True):
    strategy: str
    codec: str | None = None

    def __str__(self) -> str:
        return "+".join(filter(None, (self.strategy, self.codec)))

    @property
    def advisable(self) -> bool:
        """Whether its strategy and its codec are known to learn about as well as `sync`."""
        codec = as_codec(self.codec)
        return as_strategy(self.strategy)._advisable and (codec is None or codec._advisable)

    @property
    def exact(self) -> bool:
        """Whether it computes what one process would."""
        strategy = as_strategy(self.strategy)
        lossless = self.codec is None or isinstance(as_codec(self.codec), Factors)
        return isinstance(strategy, Sync) and strategy.split and lossless


USUAL = (
    Choice("sync"),
    Choice("sync:via=server"),
    *[Choice("sync", codec) for codec in CODECS],
    Choice("sync:via=server", "fixed"),
    *map(Choice, ("adaptive", "async", "ssp", "softsync", "backup", "hogwild")),
    Choice("async", "fixed"),
    *map(Choice, ("local-sgd", "easgd", "gossip")),
    Choice("local-sgd", "top-k"),
    *map(Choice, ("auto", "delayed", "streaming-diloco")),
)


class ProfileRequest(Struct, frozen=True):
    """What is to be measured, and for how many of each."""

    choices: list[Choice]
    workers: int
    servers: int
    whole: bool  # the script's own parallel= is overridden


class Travel(Struct, frozen=True):
    """One worker's gradient on its way: whole, or through a codec."""

    size: int  # bytes, as a server gets them
    traffic: Traffic  # for an allreduce
    encode: float = 0.0
    decode: float = 0.0  # one payload
    combine: float = 0.0  # all that a worker decodes in an allreduce
    # In the background:
    entries: int = 0  # that are trained
    averaging: float = 0.0  # a worker's arithmetic for sending each of them once


class ServerCosts(Struct, frozen=True):
    """A lone server's work."""

    arrival: float
    fold: float
    update: float  # of one term
    offer: float
    reply_size: int
    reply: float = 0.0  # through a codec
    read: float = 0.0  # the worker's decoding of that


class Option(Struct, frozen=True):
    """A choice that the script allows."""

    choice: Choice
    exchange: ExchangeName
    travel: Travel
    serving: ServerCosts | None = None

    def stands_for(self, choice: Choice) -> bool:
        """A plain `sync` that has fallen back on servers is `sync:via=server` too."""
        fallen_back = (self.choice.strategy, self.exchange) == ("sync", "server")
        served = Choice("sync:via=server", self.choice.codec)
        return choice == self.choice or (fallen_back and choice == served)


class Basics(Struct, frozen=True):
    """Passes over all the model's tensors."""

    size: int
    check: float  # that a gradient is finite
    copy: float  # to the CPU's memory
    add: float
    step: float  # the optimizer's
    socket: float  # bytes a second over loopback, with one core for both ends
    flat: bool  # the workers of a host can each step a part
    share: float = 1.0  # of the bytes, on the fullest server
    gpu: bool = False


class Profile(Struct, frozen=True, kw_only=True):
    batch: int | None  # samples, unless workers bring their own data
    batches: int | None  # in a loop over run.batches
    curve: list[tuple[float, float]]  # a piece as a part of a batch, and its time. In order
    leaving: list[tuple[float, int]]  # what is left of a piece's time as each gradient is made
    basics: Basics
    options: list[Option]
    refused: dict[str, str] = {}  # the reason, by choice
    micro_batch: int | None = None
    spmd: bool = False  # under sync, every worker would run the loop's body for each batch
    by_piece: bool = False  # the model has batch statistics or random layers
    own: list[str] = []  # those of compress= and parallel= that the script sets

    def compute(self, part: float) -> float:
        """Loading, forward and backward."""
        (least, seconds), *others = curve = self.curve
        if not others:
            return seconds * part / least
        at = min(max(1, bisect_left(curve, (part, 0.0))), len(others))
        (x0, y0), (x1, y1) = curve[at - 1], curve[at]
        return max(y0 + (y1 - y0) * (part - x0) / (x1 - x0), min(seconds, seconds * part / least))

    def hidden(self, wire: float, compute: float) -> float:
        """How much of a gradient's seconds on the wire pass while backward is still running."""
        total = unsent = sum([size for _, size in self.leaving])
        exposed = 0.0 if total else wire
        for left, size in self.leaving:
            exposed = max(exposed, wire * unsent / total - left * compute)
            unsent -= size
        return wire - exposed

    @property
    def alone(self) -> float:
        """A step of one worker."""
        return self.compute(1.0) + self.basics.check + self.basics.step
