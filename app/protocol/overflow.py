"""Prompts that may be longer than a model's context.

Ollama cuts such a prompt and says nothing, unless it is asked not to. Corral has no tokenizer, so
it tells apart only the prompts that plainly fit. For the rest it asks, and the server decides.
"""

import re
from string import ascii_lowercase
from typing import NamedTuple

from app.protocol import routes
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.requests import Request

SMALLEST_CONTEXT = 256
"""What a context is taken to be until it has been seen."""
_TEMPLATE_TOKENS, _SPECIAL_TOKENS = 64, 4
_EMBEDDING_BATCH = 2048
"""From 0.30, Ollama also cuts a text to its batch."""
_LOWER_CASE = ascii_lowercase.encode()
_MEDIA = re.compile(rb'"(?i:images?|image_url|input_audio)"(?!\s*:\s*(?:null|\[\s*]))')
_COUNT = re.compile(r"\((\d+) tokens\)|batch size: (\d+)")


class Overflow(NamedTuple):
    """Each is zero if the server did not say."""

    tokens: int = 0
    context: int = 0

    @classmethod
    def read(cls, message: str) -> "Overflow":
        return cls(*(int(each[0] or each[1]) for each in _COUNT.findall(message)[:2]))

    def refusal(self) -> ApiError:
        """Coding agents look for these very words, and then shorten their history."""
        counts = f"prompt is too long: {self.tokens} tokens > {self.context} maximum."
        message = f"{counts} This model's maximum context length is {self.context} tokens."
        return ApiError(400, message, code=ErrorCode.CONTEXT_EXCEEDED)


def plainly_fits(request: Request, context: int) -> bool:
    if request.route in (routes.EMBED, routes.OPENAI_EMBED):
        room = min(context, _batch(request)) - _SPECIAL_TOKENS
        return _body_size(request) <= room or all(_fits(each, room) for each in _texts(request))
    if not request.route.answers_in_tokens:
        return True  # Ollama refuses what is too long for the other routes, or Corral cannot ask
    size, room = _body_size(request), context - _TEMPLATE_TOKENS
    if size > 2 * room:
        return False
    body = request.json().encode() if request.is_compressed else request.body()
    # An image of a few hundred bytes can take a thousand tokens.
    return (size <= room or _most_tokens(body) <= room) and not _MEDIA.search(body)


def unforeseen_tokens(request: Request, prompt_tokens: int) -> int:
    """How many more were read than `plainly_fits` allows for, as from a Modelfile's SYSTEM."""
    if prompt_tokens - _TEMPLATE_TOKENS <= request.size / 2 or not request.route.answers_in_tokens:
        return 0
    if request.uses_cloud or _MEDIA.search(body := request.json().encode()):
        return 0  # what was found on the web, or seen in an image, says nothing of the template
    return max(int(prompt_tokens - _TEMPLATE_TOKENS - _most_tokens(body)), 0)


def _batch(request: Request) -> int:
    """A larger one than the default is not counted on, since Ollama may lower it."""
    asked = dict(request.options.others).get("num_batch", 0)
    return int(asked) if 0 < asked < _EMBEDDING_BATCH else _EMBEDDING_BATCH


def _body_size(request: Request) -> int:
    return request.json().size if request.is_compressed else request.size


def _texts(request: Request) -> list[str]:
    given = request.json().get("input")
    return [e for e in (given if isinstance(given, list) else [given]) if isinstance(e, str)]


def _fits(text: str, room: int) -> bool:
    return len(text) <= 2 * room and _most_tokens(text.encode(errors="replace")) <= room


def _most_tokens(text: bytes) -> float:
    """No tokenizer needs more than a token for a byte, and all join lower-case letters."""
    return (len(text) + len(text.translate(None, _LOWER_CASE))) / 2
