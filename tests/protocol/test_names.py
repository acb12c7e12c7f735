import pytest

from app.protocol.names import Source, matches, parse_name


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("smol", "smol:latest"),
        (" SMOL:LATEST ", "smol:latest"),
        ("library/smol", "smol:latest"),
        ("https://registry.ollama.ai/library/smol", "smol:latest"),
        ("smol:1b:LOCAL", "smol:1b"),
        ("ollama.com/library/smol", "ollama.com/library/smol:latest"),
        ("me/smol", "me/smol:latest"),
        ("hf.co/Org/Repo:Q4_K_M", "hf.co/org/repo:q4_k_m"),
        ("127.0.0.1:5000/lib/ok", "127.0.0.1:5000/lib/ok:latest"),
    ],
)
def test_spellings(text, key):
    assert parse_name(text).key == key


@pytest.mark.parametrize(
    "text",
    [
        "",
        "smol:",
        "registry.ollama.ai/smol",
        "smol@sha256:ab",
        "x:local:cloud",
        "é",
        "a" * 97,
        "a\nb",
    ],
)
def test_names_that_ollama_refuses(text):
    with pytest.raises(ValueError, match=r"invalid|not both"):
        parse_name(text)


@pytest.mark.parametrize("text", ["x:cloud", "x:120b-CLOUD", "x:8b: cloud "])
def test_cloud_names(text):
    assert parse_name(text).source is Source.CLOUD


@pytest.mark.parametrize(
    ("glob", "matched"),
    [("*", "all"), ("Llama*", "all"), ("llama3", "latest"), ("*:70b", "70b"), ("qwen*", "none")],
)
def test_globs(glob, matched):
    for tag in ("latest", "70b"):
        assert matches(f"llama3:{tag}", [glob]) == (matched in ("all", tag))
