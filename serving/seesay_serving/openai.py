"""OpenAI's chat protocol, as a translation to and from seesay's own requests and replies."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from seesay.errors import SeesayError
from seesay_serving.albums import AlbumCall
from seesay_serving.limits import MAX_HISTORY_TURNS, MAX_MESSAGE_PARTS, Items
from seesay_serving.schemas import AnswerReply, AnswerRequest, Context

# Fields that would change the reply, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "stop": ([],),
    "tools": ([],),
    "functions": ([],),
    "logprobs": (False,),
    "logit_bias": ({},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class ImageUrl(BaseModel):
    url: str = Field(description="A data URL. The server fetches nothing.")


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field(max_length=MAX_MESSAGE_PARTS)
    call: AlbumCall | None = None
    memories: Items[int] | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part])
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def texts(self) -> list[str]:
        return [part.text for part in self.content if isinstance(part, TextPart)]

    @property
    def images(self) -> list[str]:
        return [part.image_url.url for part in self.content if isinstance(part, ImagePart)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(Context, extra="allow"):
    model: str = Field("", description="Any name: the server has one model.")
    messages: list[Message] = Field(min_length=1, max_length=4 * MAX_HISTORY_TURNS)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = Field(None, ge=1, description="Capped at the limit.")
    max_tokens: int | None = Field(None, ge=1, description="Its older name.")
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None

    def as_question(self, max_tokens: int) -> AnswerRequest:
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value not in (None, *UNSUPPORTED[name]):
                raise SeesayError(f"{name} is not supported: leave it out")
        images: list[str] = []
        *history, question = self._turns(images)
        instructions = (m.texts for m in self.messages if m.role in ("system", "developer"))
        most = self.max_completion_tokens or self.max_tokens
        shared = (*Context.model_fields, "stream", "temperature", "top_p", "seed")
        fields = {name: getattr(self, name) for name in shared} | {
            **question,
            "image": images or None,
            "system": "\n".join(chain(*instructions)),
            "history": history,
            "max_tokens": most and min(most, max_tokens),
        }
        return AnswerRequest.model_validate({n: v for n, v in fields.items() if v is not None})

    def _turns(self, images: list[str]) -> list[dict[str, Any]]:
        """A greeting is left out. `images` gets each picture once, however often it is sent."""
        turns: list[dict[str, Any]] = []
        asked: list[str] = []
        seen, earlier = set[str](), 0
        for message in self.messages:
            if message.role == "assistant" and asked:
                said = {"question": " ".join(asked), "answer": " ".join(message.texts)}
                said_of_album = {"call": message.call, "memories": message.memories or []}
                turns.append({**said, **said_of_album, "new_images": len(images) - earlier})
                asked, earlier = [], len(images)
            asked += message.texts if message.role == "user" else []
            images += [url for url in dict.fromkeys(message.images) if url not in seen]
            seen.update(message.images)
        if not asked:
            raise SeesayError("messages must end with a question from the user")
        return [*turns, {"question": " ".join(asked), "new_images": len(images) - earlier}]


class AssistantMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str
    call: AlbumCall | None = None
    memories: list[int] | None = None


class Choice(BaseModel):
    index: int = 0
    message: AssistantMessage
    finish_reason: Literal["stop", "length"]


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Completion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    dropped_turns: int
    unknown_words: list[str]


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "seesay"


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


def completion(reply: AnswerReply, model: str) -> Completion:
    said = AssistantMessage(content=reply.answer, call=reply.call, memories=reply.memories)
    read, written = reply.prompt_tokens, reply.tokens
    return Completion(
        **_heading(model),
        choices=[Choice(message=said, finish_reason="length" if reply.cut_short else "stop")],
        usage=Usage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written),
        dropped_turns=reply.dropped_turns,
        unknown_words=reply.unknown_words,
    )


async def chunks(
    events: AsyncIterator[str | AnswerReply], request: ChatRequest, model: str
) -> AsyncIterator[str]:
    """The data of each server-sent event."""
    heading = _heading(model) | {"object": "chat.completion.chunk"}
    role = {"role": "assistant", "content": ""}  # in the first chunk only

    def chunk(delta: dict[str, Any], finish_reason: str | None = None, **more: Any) -> str:
        choice = {"index": 0, "delta": role | delta, "finish_reason": finish_reason}
        role.clear()
        return json.dumps(heading | {"choices": [choice]} | more)

    async for event in events:
        if isinstance(event, str):
            yield chunk({"content": event})
            continue
        whole = completion(event, model)
        found = event.model_dump(include={"call", "memories"}, exclude_none=True)
        notes = event.model_dump(include={"dropped_turns", "unknown_words"})
        yield chunk(found, whole.choices[0].finish_reason, **notes)
        if request.stream_options and request.stream_options.include_usage:
            yield json.dumps(heading | {"choices": [], "usage": whole.usage.model_dump()})
    yield "[DONE]"


def _heading(model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
