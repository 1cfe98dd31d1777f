"""RAA-Net's settings. The sizes default to the paper's."""

from dataclasses import dataclass, fields

from seesay.models.settings import ModelConfig


@dataclass(frozen=True)
class RaaNetConfig(ModelConfig):
    width: int = 512  # d, and the size of the LSTMs' states
    word_width: int = 300
    heads: int = 4
    head_width: int = 256
    fusion_dropout: float = 0.5  # `dropout` is the attention modules'; 0 there turns this off too
    local_features: str = "patches"
    global_features: str = "grid"
    round_embedding: bool = False  # as written, the equations ignore the order of the history
    min_word_count: int = 5
    caption_words: int = 40
    question_words: int = 20
    answer_words: int = 20

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and value < 1:
                raise ValueError(f"{field.name} must be at least 1, not {value}")
            if field.type is float and not 0 <= value < 1:
                raise ValueError(f"{field.name} must be from 0 to below 1, not {value}")
