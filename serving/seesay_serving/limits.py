"""What one request, and one replica, may hold. docs/serving.md states each of these."""

from typing import Annotated

from pydantic import Field

type Items[T] = Annotated[list[T], Field(fail_fast=True)]  # or each bad item would make an error

MAX_BODY_BYTES = 32 * 2**20  # an album of 100 photos of COCO's size takes 21 MiB
MAX_BODY_VALUES = 500_000  # parsed, each takes some hundred bytes, however short it is written
BODY_TIMEOUT_S = 60

MAX_TEXT_CHARACTERS = 16_000  # an answer of 2,048 tokens must fit, to come back as history
MAX_HISTORY_TURNS = 64
MAX_OPTIONS = 1024
MAX_OPTIONS_CHARACTERS = 40_000  # all together: VisDial's 100 options have about 2,000
MAX_CALL_CHARACTERS = 4000  # of an earlier turn's call, as JSON
MAX_MESSAGE_PARTS = 64

MAX_MEMORIES = 1024  # COMET's albums have 100
MAX_GRAPH_PARTS = 16_000  # memories, their attributes, groups, and the groups' members
MAX_GRAPH_CHARACTERS = 200_000

MAX_TOKENS = 2048
SHORT_MAX_TOKENS = 256  # for a model that writes no more by default
MAX_BEAMS = 8

MAX_REQUESTS = 128  # that a replica holds at once by default, running or waiting
MAX_HELD_BYTES = 8 * MAX_BODY_BYTES  # of their bodies
RETRY_AFTER_S = 1
