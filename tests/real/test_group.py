"""Usage and HTTPS, with real servers and real clients."""

import ssl

import anthropic
import ollama
import openai

from simulator.answers import GENERATING
from tests.support.certificates import self_signed
from tests.support.processes import program, run

QUESTION = [{"role": "user", "content": "Count to ten"}]


async def test_usage_is_the_sum_of_the_servers_own_counts(real_corral, real, fleet):
    direct, asked = fleet.client(real["a"].url), {"model": "only-a", "limit": 3}
    prompt_tokens = answer_tokens = 0
    for path in GENERATING:
        reply = (await direct.chat("Write a long story.", path, stream=False, **asked)).json
        counts = reply.get("usage") or reply
        names = [name for name in counts if name.endswith(("_tokens", "_count"))]
        prompt, answer = (counts[name] for name in names[:2])
        for stream in (True, False):
            through = await real_corral.chat("Write a long story.", path, stream=stream, **asked)
            assert through.answer.is_complete
            prompt_tokens, answer_tokens = prompt_tokens + prompt, answer_tokens + answer
            if stream and "completions" in path:
                assert b'"usage"' not in through.body
    for path in ("/api/embed", "/v1/embeddings"):
        reply = (await real_corral.post(path, {"model": "mini-embed", "input": ["a", "b"]})).json
        prompt_tokens += reply.get("prompt_eval_count") or reply["usage"]["prompt_tokens"]
    (row,) = (await real_corral.get("/corral/usage?by=client")).json["usage"]
    assert row == {
        "client": "anonymous",
        "requests": 2 * len(GENERATING) + 2,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": answer_tokens,
    }


async def test_real_clients_stream_over_https(real, fleet, monkeypatch):
    cert, key = self_signed()
    corral = await fleet.corral(real["a"].url, tls={"cert": cert, "key": key})
    url, asked = corral.url.replace("http", "https"), {"model": "smol", "messages": QUESTION}
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))

    native = ollama.AsyncClient(url, verify=ssl.create_default_context())
    parts = await native.chat(**asked, options={"num_predict": 3}, stream=True)
    assert len([part async for part in parts]) == 4
    await native.close()
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        chunks = await client.chat.completions.create(**asked, max_tokens=3, stream=True)
        assert len([chunk async for chunk in chunks]) == 4
    async with (
        anthropic.AsyncAnthropic(base_url=url, api_key="unused") as client,
        client.messages.stream(**asked, max_tokens=3) as stream,
    ):
        assert len([piece async for piece in stream.text_stream]) == 3
    done = await run(program("ollama"), "run", "smol", "Say only yes.", OLLAMA_HOST=url)
    assert (done.returncode, bool(done.stdout.strip())) == (0, True), done.stderr
