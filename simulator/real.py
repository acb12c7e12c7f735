"""Real Ollama and llama.cpp servers with tiny models, to test the simulator and Corral against."""

import fcntl
import json
import os
import shutil
import subprocess
import tempfile
from hashlib import sha256
from pathlib import Path

import httpx
import psutil
from huggingface_hub import snapshot_download

from simulator.processes import ROOT, Process, free_port

LIBRARY = Path("manifests", "registry.ollama.ai", "library")
_STORE = ROOT / ".tools" / "models-2"
_CHATML = (
    "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n"
    "{{ end }}<|im_start|>assistant\n"
)
_MODELS: dict[str, tuple[str, dict[str, object]]] = {
    "smol": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {
            "quantize": "q8_0",
            "template": _CHATML,
            # top_k makes answers repeatable, whatever temperature a client sends.
            "parameters": {"num_thread": 1, "top_k": 1, "stop": ["<|im_end|>"]},
        },
    ),
    "mini-embed": ("sentence-transformers/all-MiniLM-L6-v2", {"parameters": {"num_thread": 1}}),
}


class RealOllama:
    def __init__(self, binary: str, home: Path, parallel: int = 1, core: int | None = None):
        self._binary = binary
        self._core = core
        self.models = home / "models"
        self.url = f"http://127.0.0.1:{free_port()}"
        self.variables = {
            "HOME": str(home),
            "OLLAMA_MODELS": str(self.models),
            "OLLAMA_HOST": self.url,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": str(parallel),
        }
        self.process: Process | None = None

    def stock(self, **names: str) -> "RealOllama":
        """Installs models before the start: each keyword is a name, for `smol` or `mini-embed`."""
        store = model_store(self._binary)
        (self.models / "blobs").mkdir(parents=True)
        for name, source in names.items():
            shutil.copytree(
                store / LIBRARY / source, self.models / LIBRARY / name.replace("_", "-")
            )
        manifests = "".join(path.read_text() for path in (self.models / LIBRARY).rglob("latest"))
        for blob in (store / "blobs").iterdir():
            if blob.name.replace("-", ":") in manifests:
                shutil.copy(blob, self.models / "blobs")
        return self

    def start(self) -> "RealOllama":
        if self.process is None:
            pin = [] if self._core is None else ["taskset", "-c", str(self._core)]
            quiet = subprocess.DEVNULL
            variables = os.environ | self.variables
            command = [*pin, self._binary, "serve"]
            self.process = Process(command, env=variables, stdout=quiet, stderr=quiet)
            self.process.wait_for(f"{self.url}/api/version")
        return self

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process = None

    def kill_runners(self) -> None:
        assert self.process
        for runner in psutil.Process(self.process.popen.pid).children():
            runner.kill()


class RealLlamaCpp:
    """With its default flags, but for these."""

    def __init__(self, binary: str, *flags: str | Path):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.command: list[str | Path] = [
            *(binary, "--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--offline"),
            *flags,
        ]
        self.process: Process | None = None

    def start(self) -> "RealLlamaCpp":
        if self.process is None:
            quiet = subprocess.DEVNULL
            self.process = Process(self.command, stdout=quiet, stderr=quiet)
            self.process.wait_for(f"{self.url}/health")
        return self

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process = None


def weights(store: Path, model: str) -> Path:
    """The GGUF file of one of the models in Ollama's store."""
    layers = json.loads((store / LIBRARY / model / "latest").read_text())["layers"]
    (digest,) = (each["digest"] for each in layers if each["mediaType"].endswith(".model"))
    return store / "blobs" / str(digest).replace(":", "-")


def one_slot(store: Path, model: str) -> list[str | Path]:
    """Flags for llama.cpp that give repeatable answers, and keep no cache in RAM."""
    tuned = ("--parallel", "1", "--ctx-size", "2048", "--cache-ram", "0", "--top-k", "1")
    return ["--model", weights(store, model), "--alias", model, *tuned]


def model_store(binary: str) -> Path:
    """Converts the models from Hugging Face on first use."""
    _STORE.parent.mkdir(exist_ok=True)
    with _STORE.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run in several processes
        if not _STORE.exists():
            with tempfile.TemporaryDirectory(dir=_STORE.parent) as home:
                _build_store(RealOllama(binary, Path(home)).start()).rename(_STORE)
    return _STORE


def _build_store(builder: RealOllama) -> Path:
    try:
        for name, (repository, recipe) in _MODELS.items():
            _import_model(builder.url, name, repository, recipe)
    finally:
        builder.kill()
    manifests = "".join(path.read_text() for path in (builder.models / LIBRARY).rglob("latest"))
    for blob in (builder.models / "blobs").iterdir():
        if blob.name.replace("-", ":") not in manifests:  # only the conversion needed it
            blob.unlink()
    return builder.models


def _import_model(url: str, name: str, repository: str, recipe: dict[str, object]) -> None:
    # Through the API, since the CLI drops the folder from 1_Pooling/config.json.
    folder, files = (
        Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"])),
        {},
    )
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
        for path in filter(Path.is_file, folder.rglob("*")):
            content = path.read_bytes()
            digest = files[str(path.relative_to(folder))] = f"sha256:{sha256(content).hexdigest()}"
            if client.head(f"/api/blobs/{digest}").status_code != 200:
                client.post(f"/api/blobs/{digest}", content=content).raise_for_status()
        body = {"model": name, "files": files, "stream": False, **recipe}
        client.post("/api/create", json=body).raise_for_status()
