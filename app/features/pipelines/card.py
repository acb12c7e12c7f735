"""How a pipeline appears where clients expect a model."""

from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from app.protocol.inventory import ModelInfo
from app.settings.pipelines import PipelineSettings

_STARTED = datetime.now(UTC)
_DETAILS = {
    "parent_model": "",
    "format": "pipeline",
    "family": "pipeline",
    "families": ["pipeline"],
    "parameter_size": "",
    "quantization_level": "",
}


def card(name: str, pipeline: PipelineSettings) -> ModelInfo:
    digest = sha256(_outline(pipeline).encode()).hexdigest()
    entry = {"modified_at": _STARTED.isoformat(), "size": 0, "digest": digest, "details": _DETAILS}
    return ModelInfo(name, digest, 0, _STARTED.timestamp(), None, False, entry).renamed(name)


def details(pipeline: PipelineSettings) -> dict[str, Any]:
    return {
        "modelfile": _outline(pipeline),
        "parameters": "",
        "template": "{{ .Prompt }}",
        "details": _DETAILS,
        "model_info": {"general.architecture": "pipeline"},  # Ollama's library requires one
        "capabilities": ["completion"],
        "modified_at": _STARTED.isoformat(),
    }


def _outline(pipeline: PipelineSettings) -> str:
    """Without prompts or addresses, which are the operator's business."""
    return "".join(f"# step {step.name}: {step.model or 'a service'}\n" for step in pipeline.steps)
