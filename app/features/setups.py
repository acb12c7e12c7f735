"""Each client's set-up. Names and keys are quoted for the language that they stand in."""

import json
import shlex
from collections.abc import Callable
from typing import NamedTuple

_REFUSE = {"X-Corral-Overflow": "refuse"}
"""An agent that is refused shortens its history. One whose prompt is cut never notices."""


class Target(NamedTuple):
    url: str
    model: str
    window: int
    key: str
    """Empty if Corral needs none."""

    @property
    def api_key(self) -> str:
        return self.key or "unused"  # most clients insist on one

    @property
    def authorization(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    @property
    def longest_answer(self) -> int:
        return min(self.window // 4, 32_000)


class SetUp(NamedTuple):
    text: Callable[[Target], str]
    usage: str
    is_agent: bool = False


def _quoted(value: object) -> str:
    """JSON's strings and objects are also those of Python and YAML, and its strings TOML's."""
    return json.dumps(value, ensure_ascii=False)


def _exports(**variables: object) -> str:
    return "\n".join(f"export {name}={shlex.quote(str(e))}" for name, e in variables.items())


def _claude_code(to: Target) -> str:
    sizes = {f"ANTHROPIC_DEFAULT_{size}_MODEL": to.model for size in ("OPUS", "SONNET", "HAIKU")}
    return _exports(
        ANTHROPIC_BASE_URL=to.url,
        ANTHROPIC_AUTH_TOKEN=to.api_key,
        ANTHROPIC_MODEL=to.model,
        **sizes,
        ANTHROPIC_CUSTOM_HEADERS="X-Corral-Overflow: refuse",
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=to.window,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=to.longest_answer,
        CLAUDE_CODE_ATTRIBUTION_HEADER=0,  # or each prompt starts differently, and no cache helps
    )


def _codex(to: Target) -> str:
    headers = ", ".join(f"{k} = {_quoted(v)}" for k, v in (to.authorization | _REFUSE).items())
    return f"""model = {_quoted(to.model)}
model_provider = "corral"
model_context_window = {to.window}
model_auto_compact_token_limit = {to.window - to.longest_answer}

[model_providers.corral]
name = "Corral"
base_url = {_quoted(to.url + "/v1")}
http_headers = {{ {headers} }}"""


def _opencode(to: Target) -> str:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Corral",
        "options": {"baseURL": f"{to.url}/v1", "apiKey": to.api_key, "headers": _REFUSE},
        "models": {to.model: {"limit": {"context": to.window, "output": to.longest_answer}}},
    }
    return json.dumps({"model": f"corral/{to.model}", "provider": {"corral": provider}}, indent=2)


def _aider(to: Target) -> str:
    """Through OpenAI's API, since on Ollama's it changes `num_ctx`, and so reloads the model."""
    name = f"openai/{to.model}"
    facts = {"max_input_tokens": to.window, "litellm_provider": "openai", "mode": "chat"}
    exports = _exports(OPENAI_API_BASE=f"{to.url}/v1", OPENAI_API_KEY=to.api_key, AIDER_MODEL=name)
    saving = f"printf %s {shlex.quote(_quoted({name: facts}))} > ~/.aider.corral.json"
    return f"{exports}\n{saving}\nexport AIDER_MODEL_METADATA_FILE=~/.aider.corral.json"


def _continue(to: Target) -> str:
    return f"""models:
  - name: {_quoted(to.model)}
    provider: ollama
    model: {_quoted(to.model)}
    apiBase: {_quoted(to.url)}
    apiKey: {_quoted(to.api_key)}
    defaultCompletionOptions:
      contextLength: {to.window}"""


def _open_webui(to: Target) -> str:
    return _exports(OLLAMA_BASE_URL=to.url, DEFAULT_MODELS=to.model)


def _python(to: Target, module: str, client: str, call: str) -> str:
    window = f"# The model takes {to.window:,} tokens."
    return f"{module}\n\n{window}\nclient = {client}\nprint({call})"


def _chat(to: Target) -> str:
    return f'model={_quoted(to.model)}, messages=[{{"role": "user", "content": "Hello"}}]'


def _langchain(to: Target) -> str:
    """It ignores `api_key`."""
    headers = _quoted({"headers": to.authorization})
    where = f"model={_quoted(to.model)}, base_url={_quoted(to.url)}, client_kwargs={headers}"
    module = "from langchain_ollama import ChatOllama"
    return _python(to, module, f"ChatOllama({where})", 'client.invoke("Hello").content')


def _ollama(to: Target) -> str:
    client = f"ollama.Client({_quoted(to.url)}, headers={_quoted(to.authorization)})"
    return _python(to, "import ollama", client, f"client.chat({_chat(to)}).message.content")


def _openai(to: Target) -> str:
    client = f"openai.OpenAI(base_url={_quoted(to.url + '/v1')}, api_key={_quoted(to.api_key)})"
    call = f"client.chat.completions.create({_chat(to)}).choices[0].message.content"
    return _python(to, "import openai", client, call)


def _anthropic(to: Target) -> str:
    client = f"anthropic.Anthropic(base_url={_quoted(to.url)}, api_key={_quoted(to.api_key)})"
    call = f"client.messages.create({_chat(to)}, max_tokens=1024).content[-1].text"
    return _python(to, "import anthropic", client, call)


SET_UPS = {
    "claude-code": SetUp(_claude_code, "paste this into a shell, and run `claude` there", True),
    "codex": SetUp(_codex, "put this at the top of ~/.codex/config.toml", True),
    "opencode": SetUp(_opencode, "save this as ~/.config/opencode/opencode.json", True),
    "aider": SetUp(_aider, "paste this into a shell, and run `aider` there", True),
    "continue": SetUp(_continue, "add this to ~/.continue/config.yaml", True),
    "open-webui": SetUp(
        _open_webui,
        "start Open WebUI with these. A key goes under Admin Settings, Connections, as Bearer auth",
    ),
    "langchain": SetUp(_langchain, "this is Python; it needs `pip install langchain-ollama`"),
    "ollama": SetUp(_ollama, "this is Python; for the `ollama` command, set OLLAMA_HOST instead"),
    "openai": SetUp(_openai, "this is Python; it needs `pip install openai`"),
    "anthropic": SetUp(_anthropic, "this is Python; it needs `pip install anthropic`"),
}
