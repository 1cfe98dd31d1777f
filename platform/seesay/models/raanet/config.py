"""RAA-Net's settings. The sizes default to the paper's."""

from dataclasses import dataclass, fields
from typing import Literal

from seesay.models.interface import ModelConfig


@dataclass(frozen=True)
class RaaNetConfig(ModelConfig):
    decoder: Literal["generative", "discriminative"] = "generative"
    width: int = 512  # d, and the size of the LSTMs' states
    word_width: int = 300
    heads: int = 4
    head_width: int = 256
    fusion_dropout: float = 0.5  # `dropout` is the attention modules'; 0 there turns this off too
    round_embedding: bool = False  # as written, the equations ignore the order of the history
    tracker: bool = False  # beyond the paper: the first stage remembers where it looked

    min_word_count: int = 5
    caption_words: int | None = None  # training cuts here. The paper has 40, 20 and 20
    question_words: int | None = None
    answer_words: int | None = None
    glove: str | None = None  # a text file of word vectors, read only when a model is created
    bert: str | None = None  # a name on the model hub, or a folder: it reads question and history

    # The ablations of Tables II and III turn these off.
    local_features: str | None = "patches"  # V_l
    global_features: str | None = "grid"  # V_g
    history_average: bool = True  # Avg(H)
    history_attention: bool = True  # T-att
    self_attention: bool = True  # V-self-att
    cross_attention: bool = True  # V-cross-att

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (int, int | None) and value is not None and value < 1:
                raise ValueError(f"{field.name} must be at least 1, not {value}")
            if field.type is float and not 0 <= value < 1:
                raise ValueError(f"{field.name} must be from 0 to below 1, not {value}")
        if self.reads == "all" and not self.views:
            raise ValueError(
                "local_features and global_features are both null: for no picture, set reads=text"
            )
        if self.tracker and (self.bert or not self.self_attention):
            raise ValueError(
                "tracker reads words for the self_attention stage: leave that on, and bert off"
            )
        if not (self.history_average or self.history_attention):
            raise ValueError(
                "history_average and history_attention are both off: "
                "for no history, set reads=question"
            )

    @property
    def caps(self) -> dict[str, int | None]:
        return {role: getattr(self, f"{role}_words") for role in super().caps}

    @property
    def views(self) -> dict[str, str]:
        """The feature of each view of the image that the model has."""
        views = {"local": self.local_features, "global": self.global_features}
        return {view: name for view, name in views.items() if name and self.reads == "all"}
