"""The bodies of requests and replies, and their limits."""

import base64
import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

from seesay.errors import SeesayError

MAX_BODY_BYTES = 16 * 2**20
MAX_TEXT_CHARACTERS = 1000
MAX_HISTORY_TURNS = 64
MAX_OPTIONS = 256
MAX_OPTIONS_CHARACTERS = 20_000  # all together: VisDial's 100 options have about 2,000

Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt `history` must not be dropped in silence


class PastTurn(Body):
    question: Text
    answer: Text


class AnswerRequest(Body):
    image: str = Field(description="The picture's file in base64, or a data URL.")
    question: Text = Field(pattern=r"\S")
    history: list[PastTurn] = Field([], max_length=MAX_HISTORY_TURNS, description="Oldest first.")
    caption: Text = ""

    def image_bytes(self) -> bytes:
        encoded = re.sub(r"\A\s*data:[^,]{0,200};base64,", "", self.image, flags=re.IGNORECASE)
        try:
            return base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError as error:
            raise SeesayError(
                "image must be base64 or a data URL: the server opens no path and fetches no URL"
            ) from error


class RankRequest(AnswerRequest):
    options: list[Text] = Field(min_length=1, max_length=MAX_OPTIONS)

    @field_validator("options")
    @classmethod
    def _short_enough(cls, options: list[str]) -> list[str]:
        if sum(map(len, options)) > MAX_OPTIONS_CHARACTERS:
            raise ValueError(f"together they have over {MAX_OPTIONS_CHARACTERS} characters")
        return options


class AnswerReply(BaseModel):
    answer: str
    tokens: int = Field(description="How many tokens the model generated.")


class RankReply(BaseModel):
    scores: list[float] = Field(description="One for each option. Higher is better.")
    ranks: list[int] = Field(description="From 1, the best. Of equal scores the earlier leads.")


class Refusal(BaseModel):
    detail: str
