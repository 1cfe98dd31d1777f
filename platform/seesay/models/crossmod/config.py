from dataclasses import dataclass

from seesay.models.settings import ModelConfig


@dataclass(frozen=True)
class CrossModConfig(ModelConfig):
    """The defaults are the paper's sizes."""

    t5: str = "google/flan-t5-base"  # a name on the model hub, or a folder
    feature: str = "patches"
    queries: int = 32
    width: int = 768
    heads: int = 12
    feed_forward: int = 2560
    groups: int = 6  # of (self-attention, self-attention, cross-attention, feed-forward) a block
    t5_history_turns: int | None = None  # T5 reads only so many earlier turns; the blocks read all
    max_history_tokens: int = 512  # the oldest turns are left out beyond this
    max_sentence_tokens: int = 256  # a caption, question or training answer is cut here

    def __post_init__(self) -> None:
        sizes = "queries", "width", "heads", "feed_forward", "groups", "max_sentence_tokens"
        least = dict.fromkeys(sizes, 1) | {"t5_history_turns": 0, "max_history_tokens": 0}
        for name, minimum in least.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise ValueError(f"{name} must be at least {minimum}, not {value}")
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
