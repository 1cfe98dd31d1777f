from dataclasses import dataclass
from typing import Literal

from seesay.models.interface import ModelConfig
from seesay.models.lora import Lora

Hierarchy = Literal["none", "event", "day", "trip"]


@dataclass(frozen=True)
class CrossModConfig(ModelConfig):
    """The defaults are those of the paper's best model."""

    t5: str = "google/flan-t5-base"  # a name on the model hub, or a folder
    lora: Lora | None = None  # trains adapters in place of T5's weights
    feature: str = "patches"
    queries: int = 32
    width: int = 768
    heads: int = 12
    feed_forward: int = 2560
    groups: int = 6  # of (self-attention, self-attention, cross-attention, feed-forward) a block
    order: Literal["history-utterance", "utterance-history", "concatenation"] = "history-utterance"
    structure: Literal["masked", "mean", "none"] = "masked"  # the reading of equation 2
    hops: int = 1  # how many edges a key travels
    hierarchy: Hierarchy = "day"  # an album's widest groups
    protocol: Literal["joint", "official", "end-to-end"] | None = None  # for dialogs with calls
    pointer: bool = True  # beyond the paper: an album's memories are also named by attention
    align: bool = False  # beyond the paper: a first stage, which trains the blocks without T5
    t5_history_turns: int | None = None  # T5 reads only so many earlier turns; the blocks read all
    max_history_tokens: int = 512  # the oldest turns are left out beyond this
    max_sentence_tokens: int | None = None  # training cuts a caption, question or answer here

    @property
    def caps(self) -> dict[str, int | None]:
        return dict.fromkeys(super().caps, self.max_sentence_tokens)

    @property
    def two_steps(self) -> bool:
        """The call is one output, and the reply, which follows its result, another."""
        return self.protocol in ("official", "end-to-end")

    def __post_init__(self) -> None:
        sizes = "queries", "width", "heads", "feed_forward", "groups", "hops", "max_sentence_tokens"
        least = dict.fromkeys(sizes, 1) | {"t5_history_turns": 0, "max_history_tokens": 0}
        for name, minimum in least.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise ValueError(f"{name} must be at least {minimum}, not {value}")
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.align and (self.reads, self.objective, self.protocol) != ("all", "answer", None):
            raise ValueError("align needs reads=all, objective=answer and protocol=null")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be from 0 to below 1, not {self.dropout}")
