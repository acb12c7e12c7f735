"""Recognises the replies of a sick machine, which come with status 200."""

import re

from app.protocol.codecs.base import Codec
from app.protocol.codecs.openai import GAVE_UP, OpenAICodec
from app.protocol.replies import Usage
from app.protocol.transcript import Transcript

REPEAT_GUARD = 30
"""Ollama 0.24 ends a stream, with no error, when one token repeats more often than this."""

FEW_REPEATS = 3
"""At the very start of an answer, this many are already suspicious."""

_SHORT_REPLY = 8192
_ONE_TOKEN = re.compile(
    rb'"(?:content|response|text|thinking|reasoning)": ?" ?([^" ]{1,32}?)(?: ?\1){2,} ?"'
)
_TOOL_CALL = re.compile(rb'"tool_calls": ?\[{|"type": ?"tool_use"')
"""Its arguments can hold any JSON at all."""
_GAVE_UP = re.compile(rb'"finish_reason": ?"(%s)"' % "|".join(GAVE_UP).encode())
_ZEROS = re.compile(rb"\[(?:-?0(?:\.0)?, ?){2,}-?0(?:\.0)?\]")
_NO_NUMBERS = re.compile(rb'[\[,] ?\[\]|, ?"embedding": ?\[\]|"embedding": ?\[\],')
"""But `/api/embeddings` answers a request that only loads the model with one empty vector."""
_ZEROS_IN_BASE64 = re.compile(rb'"AAAAAAAAAAAAAAAA+={0,2}"')


def is_one_token_repeated(body: bytes, usage: Usage) -> bool:
    """Of a whole reply. One that Ollama stopped has no counts, so a wanted `aaa` passes."""
    if len(body) > _SHORT_REPLY or (usage.answer_tokens and b'"done":false' not in body):
        return False
    return _ONE_TOKEN.search(body) is not None and not _TOOL_CALL.search(body)


def was_given_up(body: bytes, codec: type[Codec]) -> bool:
    """Of a whole reply. OpenAI's has the model's words in strings, where quotes are escaped."""
    return issubclass(codec, OpenAICodec) and _GAVE_UP.search(body) is not None


def has_empty_vector(body: bytes) -> bool:
    if b"[]" in body and _NO_NUMBERS.search(body):
        return True
    return bool(_ZEROS.search(body) or _ZEROS_IN_BASE64.search(body))


def may_be_garbage(transcript: Transcript, is_suspect: bool) -> bool:
    """Whether a stream's first frames should be held back until it says something else."""
    is_one_token = not transcript.finished and transcript.repeats() == transcript.tokens
    return is_one_token and transcript.tokens >= (1 if is_suspect else FEW_REPEATS)
