import json

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from app.protocol.errors import ApiError
from app.protocol.requests import LoadOptions, Request, read_request
from app.protocol.routes import OPENAI_MODEL, ROUTES, Kind, find_route

FORM = (
    b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\nRIFF\r\n'
    b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper\r\n--x--\r\n'
)
MULTIPART = {"content-type": "multipart/form-data; boundary=x"}
ZSTD = {"content-encoding": "zstd"}
KEYS = [
    "model",
    "messages",
    "content",
    "role",
    "options",
    "num_ctx",
    "tools",
    "input",
    "keep_alive",
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=12,
)
WITH_A_MODEL = [r for r in ROUTES if r.kind in (Kind.GENERATE, Kind.EMBED, Kind.SHOW)]
RELAYED = st.sampled_from(WITH_A_MODEL)
NAMED_IN_JSON = st.sampled_from(
    [r for r in WITH_A_MODEL if not r.takes_form and r is not OPENAI_MODEL]
)


def read(body, path="/api/chat", query="", headers=None):
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    request = Request(find_route(path), body, headers or {}, query)
    if request.has_json:
        request.json(max_size=2**20)
    return read_request(request, path)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"model": NaN}', 400, "NaN"),
        (b'{"model": 5}', 400, "must be a string"),
        ('{"model": "m"}'.encode("utf-16"), 400, "not valid JSON"),
        (b'{"model": "m", "x": ' + b"[" * 100_000, 400, "nested too deeply"),
        (b'{"model": "m", "x": [' + b"[]," * 600_000 + b"[]]}", 413, "commas and brackets"),
    ],
    ids=range(5),
)
def test_refusals(body, status, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        read(body)
    assert refusal.value.status == status


def test_a_nested_model_key_is_not_the_model():
    assert read({"model": "outer", "options": {"model": "inner"}}).model == "outer"


def test_zstd_is_read_on_v1_only_and_within_the_limit():
    packed = zstandard.compress(b'{"model": "m"}')
    assert read(packed, "/v1/responses", headers=ZSTD).body() == packed
    with pytest.raises(ApiError, match="not valid JSON"):
        read(packed, headers=ZSTD)
    with pytest.raises(ApiError, match="once decompressed"):
        read(zstandard.compress(b" " * 2**26), "/v1/responses", headers=ZSTD)


@pytest.mark.parametrize(
    ("query", "model"), [("", "whisper"), ("model=a&model=b", "a"), ("model=a;b", "whisper")]
)
def test_a_transcription_names_its_model_in_the_query_or_else_the_form(query, model):
    assert read(FORM, "/v1/audio/transcriptions", query, MULTIPART).model == model


@pytest.mark.parametrize(
    ("fields", "unloads"),
    [
        ({"keep_alive": 0}, True),
        ({"keep_alive": "0s", "prompt": ""}, True),
        ({"keep_alive": "0h0m"}, True),
        ({"keep_alive": 0, "prompt": "hi"}, False),
        ({"keep_alive": "10s"}, False),
        ({"keep_alive": 0, "prompt": "hi", "PROMPT": ""}, True),
        ({}, False),
    ],
)
def test_unloads(fields, unloads):
    assert read({"model": "m"} | fields, "/api/generate").unloads == unloads


def test_only_options_that_reload_count_and_only_on_native_routes():
    body = {"model": "m", "options": {"num_ctx": 8192.0, "temperature": 0, "num_gpu": 0}}
    assert read(body).options == LoadOptions(8192, (("num_gpu", 0),))
    assert read(body, "/v1/chat/completions").options == LoadOptions()


@pytest.mark.parametrize(
    "body",
    [
        b'{"model": "m:cloud", "MODEL": "m"}',
        b'{"model": "m", "tools": [{"TYPE": "web_search_20250305"}]}',
        b'{"model": "m", "tools": [{"type": "web_search", "type": null}], "tools": [{}]}',
    ],
)
def test_repeated_keys_do_not_hide_the_cloud(body):
    assert read(body, "/v1/messages").uses_cloud


def test_changing_the_model_keeps_everything_else():
    changed = read(b'{"model": "a", "n": 1e999, "x": null} junk').for_model("b")
    assert changed.body() == b'{"n":1e999,"x":null,"model":"b"}'


@given(NAMED_IN_JSON, st.binary(max_size=60))
def test_any_bytes_after_the_object_or_in_a_string_are_accepted(route, junk):
    in_string = bytes(byte for byte in junk if byte >= 32 and byte not in b'"\\')
    body = b'{"model": "m", "x": "' + in_string + b'"}' + junk
    request = read(body, route.path)
    assert (request.key, request.body()) == ("m:latest", body)


@given(RELAYED, st.binary(max_size=60), st.sampled_from([{}, ZSTD, MULTIPART]), st.integers(0, 60))
def test_bytes_that_name_no_model_are_refused_as_the_clients_mistake(route, junk, headers, cut):
    for body in (junk, FORM[:cut] + junk):
        with pytest.raises(ApiError) as refusal:
            read(body, route.path, headers=headers)
        assert refusal.value.status in (400, 404)


@given(NAMED_IN_JSON, st.dictionaries(st.sampled_from(KEYS), VALUES))
def test_arbitrary_json_keeps_its_model(route, fields):
    request = read(fields | {"model": "m"}, route.path)
    assert request.key == "m:latest"
    assert json.loads(request.for_model("other").body()) == fields | {"model": "other"}


def test_keys_fold_only_as_far_as_gos_do():
    assert not read({"model": "m", "messages": [{}], "meßages": [], "keep_alive": 0}).unloads
