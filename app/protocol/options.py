"""Catches mistakes in a model's options. Ollama ignores a name that it does not know."""

from difflib import get_close_matches
from typing import Any

_NUMBERS = (
    *("frequency_penalty", "min_p", "presence_penalty", "repeat_last_n", "repeat_penalty"),
    *("seed", "temperature", "top_k", "top_p", "typical_p", "num_keep", "num_predict"),
    *("draft_num_predict", "main_gpu", "num_batch", "num_ctx", "num_gpu", "num_thread"),
)
_KNOWN = (*_NUMBERS, "stop", "use_mmap")
_MEANT = {name: name for name in _KNOWN} | {"max_tokens": "num_predict"}


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    """A name that resembles no known one passes, since a later Ollama may have it."""
    for name, value in options.items():
        if name in _NUMBERS and value is not None and type(value) not in (int, float):
            raise ValueError(f"the option {name} takes a number, not {value!r}")
        if name not in _KNOWN and (close := get_close_matches(name.lower(), _MEANT, cutoff=0.8)):
            raise ValueError(f"Ollama has no option {name}; did you mean {_MEANT[close[0]]}?")
    return options
