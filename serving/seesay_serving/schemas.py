"""The bodies of requests to seesay's own routes, and of their replies."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from seesay.dialog import Turn
from seesay.inference.sampler import Decoding
from seesay_serving import limits
from seesay_serving.albums import AlbumCall
from seesay_serving.limits import Items

Text = Annotated[str, Field(max_length=limits.MAX_TEXT_CHARACTERS)]
Name = Annotated[str, Field(max_length=100)]
NewImages = Annotated[
    int,
    Field(ge=0, description="How many of `image` come with it. The first question has all others."),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt `history` must not be dropped in silence


class PastTurn(Body):
    question: Text
    new_images: NewImages = 0
    answer: Text
    call: AlbumCall | None = Field(None, description="For an album: as the reply gave it.")
    memories: list[int] = Field([], max_length=limits.MAX_MEMORIES, description="The same.")

    @field_validator("call")
    @classmethod
    def _short_enough(cls, call: AlbumCall | None) -> AlbumCall | None:
        if call and len(call.model_dump_json()) > limits.MAX_CALL_CHARACTERS:
            raise ValueError(f"it has over {limits.MAX_CALL_CHARACTERS} characters")
        return call

    def turn(self) -> Turn:
        call = self.call.call() if self.call else None
        return Turn(
            self.question,
            self.answer,
            call=call,
            shown=tuple(self.memories),
            new_images=self.new_images,
        )


class Context(BaseModel):
    """What a request can be about, other than an image."""

    caption: Text = ""
    features: dict[Name, str | Items[Items[float]]] | None = Field(
        None,
        description="In place of pictures, by name: rows of numbers, or little-endian float32 in "
        "base64. An album has a row for each memory, in the graph's order.",
    )
    graph: dict[str, Any] | None = Field(None, description="A memory graph in COMET's format.")
    photos: dict[Name, str] | None = Field(
        None, description="With `graph`: each memory's picture, like `image`, by `memory_id`."
    )


class Question(Context, Body):
    image: str | Items[str] | None = Field(
        None,
        description="The picture's file in base64, or a data URL. A pretrained model also takes "
        "none, or a list.",
    )
    question: Text = Field(pattern=r"\S")
    new_images: NewImages = 0
    system: Text = Field("", description="Instructions, which only a pretrained model follows.")
    history: list[PastTurn] = Field(
        [], max_length=limits.MAX_HISTORY_TURNS, description="Oldest first."
    )


class AnswerRequest(Question):
    stream: bool = Field(
        False, description='Server-sent events: `{"delta": text}`, and last the whole reply.'
    )
    attention: bool = Field(False, description="Add what the model attended to.")
    max_tokens: int | None = Field(None, ge=1, le=limits.MAX_TOKENS)
    beams: int = Field(1, ge=1, le=limits.MAX_BEAMS)
    temperature: float = Field(0, ge=0, le=2, description="0 takes the likeliest token.")
    top_p: float = Field(1, gt=0, le=1)
    seed: int | None = Field(None, ge=0, lt=2**63)

    def decoding(self) -> Decoding:
        return Decoding(self.max_tokens, self.beams, self.temperature, self.top_p, self.seed)


class RankRequest(Question):
    options: list[Text] = Field(min_length=1, max_length=limits.MAX_OPTIONS)

    @field_validator("options")
    @classmethod
    def _short_enough(cls, options: list[str]) -> list[str]:
        if sum(map(len, options)) > limits.MAX_OPTIONS_CHARACTERS:
            raise ValueError(f"together they have over {limits.MAX_OPTIONS_CHARACTERS} characters")
        return options


class AttentionMap(BaseModel):
    stage: str
    boxes: list[list[float]] = Field(
        description="For each weight x0, y0, x1, y1, as shares of the upright picture. "
        "Empty for precomputed features that lie on no grid."
    )
    weights: list[float]


class Attention(BaseModel):
    """Each set of weights adds up to 1, or is empty."""

    looks: list[AttentionMap]
    history: list[float] = Field(description="The caption, then each earlier turn.")
    memories: dict[str, dict[int, float]] = Field(description="By stage, then by id.")


class Reply(BaseModel):
    dropped_turns: int = Field(description="The oldest turns that did not fit in the context.")
    unknown_words: list[str] = Field(
        description="Those of the question, caption and options that the model cannot tell apart."
    )


class AnswerReply(Reply):
    answer: str
    tokens: int = Field(description="How many tokens the model generated.")
    prompt_tokens: int = Field(description="How many it read.")
    cut_short: bool = Field(description="The answer stopped at `max_tokens`.")
    call: AlbumCall | None = None
    memories: list[int] | None = Field(None, description="The ids of those that the call found.")
    attention: Attention | None = None


class RankReply(Reply):
    scores: list[float] = Field(description="One for each option. Higher is better.")
    ranks: list[int] = Field(description="From 1, the best. Of equal scores the earlier leads.")
