"""Fixtures for the tests on real Ollama and llama.cpp."""

import asyncio
import shutil

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from simulator.real import LIBRARY, RealLlamaCpp, RealOllama, model_store, one_slot
from tests.support.processes import program, run


def ollama_with_models():
    try:
        model_store(binary := program("ollama"))
    except LocalEntryNotFoundError:
        pytest.skip("needs two small models from Hugging Face, which cannot be reached")
    return binary


@pytest.fixture(scope="session")
def _real_servers(tmp_path_factory):
    binary = ollama_with_models()
    a = RealOllama(binary, tmp_path_factory.mktemp("a")).stock(smol="smol", only_a="smol")
    b = RealOllama(binary, tmp_path_factory.mktemp("b")).stock(smol="smol", mini_embed="mini-embed")
    yield a, b
    a.kill()
    b.kill()


@pytest.fixture
async def real(_real_servers):
    """Both have `smol`. Only a has `only-a`, and only b has `mini-embed`."""
    await asyncio.gather(*(asyncio.to_thread(server.start) for server in _real_servers))
    libraries = [server.models / LIBRARY for server in _real_servers]
    stocked = {model for library in libraries for model in library.iterdir()}
    yield dict(zip("ab", _real_servers, strict=True))
    for created in {model for library in libraries for model in library.iterdir()} - stocked:
        shutil.rmtree(created)


@pytest.fixture
async def real_corral(real, fleet):
    entries = [{"name": name, "url": server.url} for name, server in real.items()]
    return await fleet.corral(*entries, health={"interval": "200ms", "timeout": "5s"})


@pytest.fixture
def own_real(tmp_path):
    """Starts servers that a test may change as it likes."""
    binary, started = ollama_with_models(), []

    async def start(parallel=1, **models):
        (home := tmp_path / f"ollama-{len(started)}").mkdir()
        started.append(server := RealOllama(binary, home, parallel))
        return await asyncio.to_thread((server.stock(**models) if models else server).start)

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def plain_llama_cpp():
    """Starts a server with its default flags, but for those given."""
    binary, started = program("llama-server"), []

    async def start(*flags):
        started.append(server := RealLlamaCpp(binary, *flags))
        return await asyncio.to_thread(server.start)

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def models_folder():
    return model_store(ollama_with_models())


@pytest.fixture
def llama_cpp(plain_llama_cpp, models_folder):
    """Starts a server with one slot and no cache in RAM."""
    return lambda model="smol", *flags: plain_llama_cpp(*one_slot(models_folder, model), *flags)


async def ollama_cli(url, *arguments):
    return await run(program("ollama"), *arguments, OLLAMA_HOST=url)
