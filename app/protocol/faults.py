"""Whose fault an error reply is. Its status alone misleads, so the message decides."""

import re
from enum import Enum

from app.protocol.replies import unwrapped


class Fault(Enum):
    """The values are metric labels."""

    CLIENT = "client"
    MISSING = "missing"
    """This backend lacks the model, or is too old for the route."""
    UNSUPPORTED = "unsupported"
    """This kind of server cannot honour the request, although another may."""
    TOO_LONG = "too_long"
    """The prompt does not fit this runner's context, although it may fit another's."""
    CROWDED = "crowded"
    """The slots share one context, and the requests in them filled it."""
    BUSY = "busy"
    LOAD = "load"
    """This model cannot be loaded on this backend."""
    CRASH = "crash"
    """The model's runner died, perhaps because of this request."""
    GARBAGE = "garbage"
    """One token repeated, or vectors of zeros. A sick machine gives these for any input."""
    UNEXPLAINED = "unexplained"
    UNREACHABLE = "unreachable"
    BROKEN = "broken"
    """The connection broke, stalled or carried nonsense."""
    FROZEN = "frozen"
    LATE = "late"
    """It ran past the time that its caller allows for one attempt."""


REPEAT_LIMIT = "prediction aborted, token repeat limit reached"
"""Ollama's words from 0.40. Before that, it only stopped."""

# Anchored, because Ollama's messages can go on to quote what the client sent.
_BY_MESSAGE = {
    Fault.TOO_LONG: (
        r"(the )?input length (\(\d+ tokens\) )?exceeds",
        "the prompt is longer than the context",
        r"(the )?request (\(\d+ tokens\) )?exceeds the available context",
        r"input (\(\d+ tokens\) )?is (too large to process|larger than the max context)",
        r"the input \(\d+ tokens\) is longer than the model's context",  # SGLang
    ),
    Fault.CROWDED: ("context size has been exceeded",),
    Fault.UNEXPLAINED: ("embedding contains NaN", "llama-server chat error: .{0,40}compute error"),
    Fault.CLIENT: (
        "(?s:.*)Jinja Exception: ",  # the model's template refuses these messages
        *('option "', "invalid (format|option|json schema|image|input)", "template( error)?:"),
        "failed to (process inputs|decode image)",
        *("failed to load model vocabulary required for format", "image: unknown format"),
        *("failed to create new sequence", "this model (is missing data|does not support)"),
        *("llama-server (chat|template) error", "no user query found in messages"),
        # A tool call that the model wrote badly, in the words of each of Ollama's parsers.
        *("error parsing tool call", "llama-server returned invalid tool call", "XML syntax error"),
        *(
            "failed to parse ",
            r"invalid (argument|tool call|function call|object entry|character ')",
        ),
        "(empty|incomplete|malformed|mismatched|missing|undeclared|unterminated) "
        ".{0,20}(function|tool call|arg|ATEM|string)",
        *("expected ('|element type)", "no tool calls? found", "unexpected end of JSON input"),
        *(r"tool \S+ (not found|is not declared)", r"required argument \S+ is missing"),
    ),
    Fault.LOAD: (
        *(
            "model requires ",
            "memory layout cannot",
            "(unable to load|error loading) (full )?model",
        ),
        *("llama(-server| runner) process has terminated", "model failed to load"),
        *(
            "timed? ?out waiting for (llama|mlx)",
            "llama-server (reported out-of-memory|startup failed)",
        ),
        "model name=.* failed to load",  # llama.cpp's router
        *("mlx runner failed", "(error starting|failed to start) (llama-server|mlx runner)"),
    ),
    Fault.CRASH: (
        *("model runner has unexpectedly stopped", "an error was encountered while running"),
        *("do (embedding|load) request", "llama(-server| runner) process no longer running"),
        *("mlx runner exited unexpectedly", "error reading llama-server"),
    ),
    Fault.BUSY: ("server busy", "model limit reached"),
    Fault.GARBAGE: (REPEAT_LIMIT,),
}
_PATTERNS = [(fault, re.compile("|".join(starts), re.I)) for fault, starts in _BY_MESSAGE.items()]

_NO_SUCH_ROUTE = (
    *("404 page not found", "405 method not allowed"),  # Ollama
    "File Not Found",  # llama.cpp
    *('{"detail":"Not Found"}', '{"detail":"Method Not Allowed"}'),  # vLLM and other FastAPI apps
)
_BEYOND_THIS_SERVER = (
    # vLLM and SGLang refuse a `max_tokens` that the context could not hold. Ollama takes it.
    *("this model's maximum context", "requested token count exceeds"),
    r"'?max_(completion_)?tokens.{0,40}(is too large|cannot be greater)",
    *(".{0,40}tool.choice.{0,40} requires --", r"the model does not support \w+( \w+)? API"),
    *(".{0,200} is not a multimodal model", r"at most \d+ (image|audio)"),
    "this model does not appear to be an embedding model",
    *("(image|audio) input is not supported", "the current context does not logits"),  # llama.cpp
)
_is_beyond_this_server = re.compile("|".join(_BEYOND_THIS_SERVER), re.I).match
_is_unknown_to_router = re.compile("model ('.*' not found|is not loaded)").match

_is_about_memory = re.compile(
    r"out.of.memory|(requires more|insufficient) (\w+ )?memory|memory layout|cudaMalloc"
    "|(failed|unable) to allocate",
    re.I,
).search
_WORDS = {
    Fault.CLIENT: "refused the request",
    Fault.MISSING: "lacks the model or the route",
    Fault.UNSUPPORTED: "cannot do what was asked",
    Fault.TOO_LONG: "has too small a context",
    Fault.CROWDED: "filled the context that its slots share",
    Fault.BUSY: "was too busy",
    Fault.LOAD: "could not load the model",
    Fault.CRASH: "had the model crash",
}

NOBODYS_FAULT = (Fault.CLIENT, Fault.UNSUPPORTED, Fault.TOO_LONG, Fault.CROWDED)


def in_words(fault: Fault, message: str) -> str:
    """The end of a sentence about the backend. Unlike its own words, it quotes no prompt."""
    if fault in (Fault.LOAD, Fault.CRASH, Fault.UNEXPLAINED) and _is_about_memory(message):
        return "ran out of memory"
    return _WORDS.get(fault, "reported an error")


def lacks_route(status: int, message: str) -> bool:
    """A server that lacks only the model also answers 404, in other words."""
    return status in (404, 405) and message in _NO_SUCH_ROUTE


def classify(status: int, message: str) -> Fault:
    status, message = unwrapped(status, message)
    for fault, pattern in _PATTERNS:
        if pattern.match(message):
            return fault
    if status == 404 or lacks_route(status, message):
        return Fault.MISSING
    if status == 429:
        return Fault.BUSY
    return Fault.CLIENT if 400 <= status < 500 or status == 501 else Fault.UNEXPLAINED


def classify_openai(status: int, message: str) -> Fault:
    """For llama.cpp and other OpenAI-compatible servers."""
    if status == 501 or _is_beyond_this_server(message):
        return Fault.UNSUPPORTED
    if _is_unknown_to_router(message):
        return Fault.MISSING
    if status == 401:  # the key is Corral's, and not the client's
        return Fault.UNEXPLAINED
    return Fault.BUSY if status == 503 else classify(status, message)
