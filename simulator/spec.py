"""What kind of machine to simulate."""

import re
from dataclasses import dataclass, field

OLD, MIDDLE, NEW = "0.24.0", "0.33.0", "0.40.15"
"""The three generations. The later two run their models in llama-server."""
USUAL_BATCH = 2048


@dataclass
class Spec:
    models: list[str] = field(default_factory=lambda: ["m:latest"])
    """A name with `embed` gives vectors, one with `think` thinks, and one with `open` has a
    template that leaves a trailing assistant message open. From 0.30, one with `jinja` uses the
    template in its file, which refuses a late system message, and one with `text` takes no
    images."""
    slots: int = 1
    tokens_per_second: float = 0
    """Of each slot. Zero is instant, here and below."""
    prompt_tokens_per_second: float = 0
    load_seconds: float = 0
    seconds_before_slot: float = 0
    """Work that overlaps with other requests' generation."""
    max_loaded: int = 3
    answer_tokens: int = 12
    """Where an answer ends by itself."""
    num_predict: int | None = None
    """The limit in every model's Modelfile."""
    thought_tokens: int = 6
    version: str = OLD
    context: int = 4096
    """The default, which Ollama derives from the machine's memory."""
    trained_context: int | None = None
    """Ollama lowers a larger `num_ctx` to this."""
    shares_context: bool = False
    """Between its slots, as llama.cpp does by default."""
    is_on_gpu: bool = True
    is_windows: bool = False
    weights: str = ""
    """Machines that differ in this have different digests for the same name."""
    signs: bool = False
    """Each word and vector then shows which build of the model made it."""
    port: int = 0

    def is_at_least(self, *release: int) -> bool:
        return [int(part) for part in re.findall(r"\d+", self.version)] >= [*release]

    @property
    def uses_llama_server(self) -> bool:
        return self.is_at_least(0, 30)

    @property
    def is_new(self) -> bool:
        return self.is_at_least(0, 40)

    @property
    def generation(self) -> int:
        return self.uses_llama_server + self.is_new

    @property
    def crash_message(self) -> str:
        if self.is_new:
            return "llama-server process no longer running: signal: killed"
        return "an error was encountered while running the model: unexpected EOF"

    @property
    def out_of_memory_message(self) -> str:
        if self.is_new:
            return "llama-server reported out-of-memory during startup: cudaMalloc failed"
        if self.uses_llama_server:
            return "llama-server process has terminated: ggml_aligned_malloc: insufficient memory"
        return "model requires more system memory (45.1 GiB) than is available (22.3 GiB)"
