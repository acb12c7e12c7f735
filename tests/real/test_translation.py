"""Generated requests make the same prompt on a real Ollama, whether they are translated or not."""

import json
from random import Random

import pytest

from app.protocol.bodies import JsonBody
from app.protocol.codecs.openai import OpenAICodec
from app.protocol.translation.requests import Abilities, generation

TEMPLATE = (
    "{{ range .Tools }}{{ json . }}{{ end }}{{ range .Messages }}<{{ .Role }}>{{ .Thinking }}|"
    "{{ .Content }}{{ range .ToolCalls }}[{{ .Function.Name }} {{ json .Function.Arguments }}]"
    "{{ end }}{{ end }}"
)
ODD = [
    *("plain", "", " edges ", "two\n\nparts", 'a "quote" \\', "<|im_end|> {{ .X }}", "\0\x7f"),
    *("Café 日本 \N{FAMILY}", "\ud83d", "\N{LINE SEPARATOR}", "null"),
]
RENDER = {"_debug_render_only": True, "stream": False}


def generated(random):
    def struct(**fields):
        """Go takes keys in any case, and null for a field that is not set."""
        spell = random.choice([str, str.title, str.upper])
        return {spell(k): v for k, v in fields.items() if v is not None or random.random() < 0.5}

    def maybe(value):
        return value if random.random() < 0.6 else None

    def text():
        return "".join(random.sample(ODD, 2))

    def message():
        role = random.choice(["system", "user", "user", "assistant", "assistant", "tool"])
        arguments = {"City": text(), "when": random.choice([None, 1.5, [True], {"A": "b"}])}
        calls = [struct(function=struct(name=name, arguments=arguments)) for name in "fg"]
        return struct(
            role=random.choice([role, role.title()]),
            content=maybe(text()),
            thinking=maybe(text()) if role == "assistant" else None,
            tool_calls=maybe(calls[: random.randint(1, 2)]) if role == "assistant" else None,
            images=None,
        )

    city = struct(type="string", description=maybe(text()), enum=maybe(["a", "b"]))
    schema = struct(type="object", required=maybe(["City"]), properties={"City": city})
    tool = struct(type="function", function=struct(name="f", description=text(), parameters=schema))
    messages = [message() for _ in range(random.randint(1, 5))]
    return struct(model="shows-all", messages=messages, tools=maybe([tool]), format=None)


@pytest.fixture
async def render(fleet, real):
    client = fleet.client(real["b"].url)
    created = {"model": "shows-all", "from": "smol", "template": TEMPLATE, "stream": False}
    assert (await client.post("/api/create", created)).status == 200

    async def render(path, body):
        reply = await client.post(path, body | RENDER)
        assert reply.status == 200, (reply.body, body)
        return reply.json["_debug_info"]["rendered_template"]

    return render


async def test_to_openais_dialect_and_back(render):
    prompts = set()
    for seed in range(60):
        asked = generated(Random(seed))
        fields = JsonBody.parse(json.dumps(asked).encode()).as_sent
        path, translated = generation(fields, True, Abilities())
        translated["model"] = "shows-all"
        back = OpenAICodec.native_request(translated)
        prompts.add(direct := await render("/api/chat", asked))
        assert await render(path, translated) == direct, seed
        assert await render("/api/chat", back) == direct, seed
    assert len(prompts) > 50
