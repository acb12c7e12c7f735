"""`corral connect`."""

import json
import sys
import tomllib

import pytest
import yaml

from app.features.setups import SET_UPS, Target
from simulator.language import answer_to
from tests.support.processes import run, run_corral

KEY = 'it\'s "a" $key'
ODD = Target("http://127.0.0.1:9", "m:7b", 40_000, KEY)


def connect(corral, *arguments):
    return run_corral("connect", *arguments, "--url", corral.url)


@pytest.mark.parametrize("library", ["ollama", "openai", "anthropic"])
async def test_a_librarys_set_up_runs_as_it_is_printed(fleet, library):
    a = await fleet.backend("embed", "m", context=5000)
    corral = await fleet.corral(a, clients=[{"name": "ana", "key": KEY}])
    printed = (await connect(corral, library, "--key", KEY)).stdout
    assert "5,000 tokens" in printed
    assert (await run(sys.executable, "-c", printed)).stdout == answer_to("Hello") + "\n"


async def test_it_chooses_the_model_with_most_context_and_warns_of_a_small_one(fleet):
    aliases = {"coder": {"target": "m", "options": {"num_ctx": 65536}}}
    corral = await fleet.corral(await fleet.backend(), aliases=aliases)
    chosen, small = await connect(corral, "codex"), await connect(corral, "codex", "--model", "m")
    config = tomllib.loads(chosen.stdout)
    assert (config["model"], config["model_context_window"]) == ("coder:latest", 65536)
    assert config["model_providers"]["corral"]["base_url"] == f"{corral.url}/v1"
    assert ("too few" in chosen.stderr, "4,096 tokens is too few" in small.stderr) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["vim", "--key", "k"], "choose from claude-code"),
        (["codex", "--key", "k", "--model", "absent"], "not found"),
        (["codex"], "set --key"),
    ],
)
async def test_a_mistake_is_named(fleet, arguments, cause):
    corral = await fleet.corral(await fleet.backend(), clients=[{"name": "ana", "key": "k"}])
    done = await connect(corral, *arguments)
    assert (bool(done.returncode), done.stdout, cause in done.stderr) == (True, "", True)


def test_a_key_stays_text_in_each_language():
    texts = {name: each.text(ODD) for name, each in SET_UPS.items()}
    provider = tomllib.loads(texts["codex"])["model_providers"]["corral"]
    assert provider["http_headers"]["Authorization"] == f"Bearer {KEY}"
    assert json.loads(texts["opencode"])["provider"]["corral"]["options"]["apiKey"] == KEY
    assert yaml.safe_load(texts["continue"])["models"][0]["apiKey"] == KEY
    assert repr(f"Bearer {KEY}") in repr(compile(texts["langchain"], "", "exec").co_consts)


@pytest.mark.parametrize(
    ("client", "shown", "expected"),
    [
        ("claude-code", 'printf %s "$ANTHROPIC_AUTH_TOKEN"', KEY),
        ("aider", 'grep -o 40000 "$AIDER_MODEL_METADATA_FILE"', "40000\n"),
        ("open-webui", 'printf %s "$OLLAMA_BASE_URL"', ODD.url),
    ],
)
async def test_a_shell_reads_it(tmp_path, client, shown, expected):
    done = await run("sh", "-ec", f"{SET_UPS[client].text(ODD)}\n{shown}", HOME=str(tmp_path))
    assert done.stdout == expected
