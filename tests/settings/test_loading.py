from pathlib import Path

import pytest

from app.settings import SettingsError, load_settings

YAML = "# café\nbackends:\n  - gpu-1\n  - {url: gpu-2, labels: [no, 007]}\nqueue:\n  timeout: 10m\n"


def load(text, **flags):
    Path("corral.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_settings(Path("corral.yaml"), **flags)


def test_with_no_settings_it_fronts_the_local_ollama():
    settings = load_settings()
    assert [each.url.url for each in settings.backends] == ["http://127.0.0.1:11434"]
    assert settings.listen.authority == "127.0.0.1:11435"


def test_flags_beat_variables_which_beat_dotenv_which_beats_the_file(monkeypatch):
    text = "listen: 1\nhealth: {fall: 9, rise: 9, interval: 9}\nbackends: [file]"
    Path(".env").write_text("CORRAL_HEALTH__FALL=7\nCORRAL_HEALTH__RISE=7\nOTHER=$x\n")
    monkeypatch.setenv("CORRAL_HEALTH__RISE", "5")
    monkeypatch.setenv("CORRAL_LISTEN", "127.0.0.1:2")
    monkeypatch.setenv("CORRAL_BACKENDS", "http://a:11434, b")
    settings = load(text, listen="127.0.0.1:3")
    assert (settings.health.interval, settings.health.fall, settings.health.rise) == (9, 7, 5)
    assert settings.listen.port == 3
    assert [each.name for each in settings.backends] == ["a:11434", "b:11434"]
    assert [each.name for each in load(text, backends=["c,d"]).backends] == ["c:11434", "d:11434"]


def test_dotenv_may_name_the_file_and_other_programs_variables_are_ignored(monkeypatch):
    Path("named.yaml").write_text("allow_cloud: yes")
    Path(".env").write_bytes("CORRAL_CONFIG = named.yaml \r\nCORRAL_KEY=k\r\n".encode("utf-8-sig"))
    monkeypatch.setenv("CORRAL_PORT", "tcp://10.0.0.1:11435")
    monkeypatch.setenv("CORRAL_SERVICE_HOST", "10.0.0.1")
    assert load_settings().allow_cloud


@pytest.mark.parametrize(
    "saved",
    [
        YAML.encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.encode("cp1252"),
        YAML.replace("\n", "\r\n"),
        YAML.replace("\n", " \t\n"),
        YAML.replace(" ", "\N{NO-BREAK SPACE}"),
        YAML.replace("10m", '" 600 s "').replace("gpu-1", '" GPU-1 "'),
        YAML + "log:\nclients:\n",
    ],
    ids=range(8),
)
def test_other_spellings_give_the_same_settings(saved):
    assert load(saved) == load(YAML)
    assert load(saved).backends[1].labels == {"no", "007"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backend: [a]", "corral.yaml: backend: unknown setting; did you mean backends?"),
        ("strategy: fastest", "did you mean routing.strategy"),
        (
            "backends: [{url: a, wieght: 2}]",
            "backends[0].wieght: unknown setting; did you mean weight",
        ),
        ("backends: [{name: a}]", "backends[0].url: this key is required"),
        ("backends: [{url: a, weight: 0}]", "backends[0].weight: should be greater than 0"),
        ("backends: [{url: a, slots: many}]", "neither auto nor a whole number"),
        ("backends: [localhost, 'http://127.0.0.1:11434/']", "is listed twice"),
        ("backends: [127.0.0.1, 0.0.0.0]", "is listed twice"),
        ("backends: [corral.yaml]", "name it with --config"),
        ("backends: ['ftp://u:secret@a']", "must start with http://"),
        ("queue: {timeout: soon}", "queue.timeout: 'soon' is not a duration"),
        ("limits: {max_body: 5 parsecs}", "is not a size"),
        ("routing: fastest", "routing: expected `key: value` pairs under it, out of strategy"),
        ("routing: {strategy: random}", "'least-inflight', 'fastest' or 'weighted'"),
        ("log: {}\nlog: {}", "corral.yaml, line 2: 'log' is given twice"),
        ("log:\n\tlevel: info", "line 2: YAML does not allow a tab"),
        ("clients: [{name: a, key: 'secret]", "line 2"),
        ("- a", "expected `key: value` lines"),
        ("aliases: {a: b, b: c}", "a points to the alias b"),
        ("clients: [{name: a}]", "needs a key or networks"),
        ("clients: [{name: a, key: secret}, {name: b, key: secret}]", "the same key"),
        ("allowed_origins: [example.com]", "needs a scheme"),
        ("listen: https://localhost", "listen: https needs a certificate; set tls.cert"),
        ("backends: [{url: a, ca: corral.yaml}]", "corral.yaml holds no certificate"),
        ("extra_routes: [/api/delete]", "not for inference"),
        ("extra_routes: [/v1/../api/me]", "is not a path"),
        ("aliases: {a: {target: b, options: {num_ctxx: 1}}}", "did you mean num_ctx"),
        ("#" * 2**21, "at most 1 MiB"),
    ],
    ids=range(28),
)
def test_a_mistake_names_its_place_and_fix(text, message):
    with pytest.raises(SettingsError) as error:
        load(text)
    assert message in str(error.value)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CORRAL_QUEUE__TIMEOUT", "CORRAL_QUEUE__TIMEOUT: queue.timeout: 'x' is not a duration"),
        ("CORRAL_BACKEND", "did you mean backends"),
        ("CORRAL_STRATEGY", "CORRAL_ROUTING__STRATEGY"),
        ("CORRAL_LOG_LEVEL", "CORRAL_LOG__LEVEL"),
    ],
)
def test_a_mistake_in_a_variable_names_the_variable(monkeypatch, name, message):
    monkeypatch.setenv(name, "x")
    with pytest.raises(SettingsError, match=message):
        load(YAML)


def test_a_cluster_needs_its_package(monkeypatch):
    monkeypatch.setattr("app.settings.fields.find_spec", lambda _: None)
    with pytest.raises(SettingsError, match=r"cluster\.url: this needs the redis package"):
        load("cluster: {url: 'redis://valkey'}")


def test_a_file_that_is_not_unicode_is_said_to_be(caplog):
    load(YAML.encode("cp1252"))
    assert "corral.yaml is not Unicode, and was read as cp1252" in caplog.text


def test_variables_may_be_json_at_any_depth(monkeypatch):
    Path(".env").write_text('CORRAL_CLIENTS=\'[{"name": "a", "key": "$x"}]\'\nCORRAL_LOG=\n')
    monkeypatch.setenv("CORRAL_QUEUE", '{"timeout": 5, "max_requests": 1}')
    monkeypatch.setenv("CORRAL_QUEUE__MAX_REQUESTS", " 2 ")
    monkeypatch.setenv("CORRAL_ALIASES__FAST__FALLBACK", "a,b")
    monkeypatch.setenv("CORRAL_ADMIN_NETWORKS", '["10.0.0.0/8"]')
    monkeypatch.setenv("CORRAL_BACKENDS", "[::1]:5")
    settings = load("aliases: {fast: {target: m}}")
    assert (settings.queue.timeout, settings.queue.max_requests) == (5, 2)
    assert (settings.aliases["fast"].target, settings.aliases["fast"].fallback) == ("m", ("a", "b"))
    assert (settings.clients[0].key, settings.backends[0].name) == ("$x", "[::1]:5")
    assert [*map(str, settings.admin_networks)] == ["10.0.0.0/8"]


@pytest.mark.parametrize(
    "line", ["CORRAL_LOG__LEVEL=loud", "CORRAL_BACKEND=a", "CORRAL_LISTEN__PORT=1"]
)
def test_a_mistake_in_dotenv_names_the_file_and_the_variable(line):
    Path(".env").write_text(line)
    with pytest.raises(SettingsError, match=f"^.env: {line.partition('=')[0]}: "):
        load(YAML)


def test_a_missing_file_is_an_error():
    with pytest.raises(SettingsError, match=r"absent\.yaml: cannot be read"):
        load_settings(Path("absent.yaml"))


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ('"Prix\xa0: {{ input }} " \t', "Prix\xa0: {{ input }} "),
        ("10\xa0km", "10\xa0km"),
        ("|\n        Prix\xa0: \n\xa0\xa0\xa0\xa0\xa0\xa0\xa0\xa0 a\t\n", "Prix\xa0: \n a\t\n"),
    ],
    ids=["quoted", "plain", "block"],
)
def test_a_prompt_keeps_its_odd_spaces(written, kept):
    text = (
        f"pipelines:\n  p:\n    steps:\n    - name:\xa0s\n      model: m\n      prompt: {written}"
    )
    assert load(text).pipelines["p"].steps[0].prompt.source == kept


def test_a_variable_fills_a_key_a_header_or_a_url_and_no_prompt(monkeypatch):
    monkeypatch.setenv("SECRET", "s3/cr@t")
    Path(".env").write_text("HOST=gpu-7")
    settings = load("""
backends: [{url: "http://me:${SECRET}@${HOST}:1", headers: {X-Token: "Bearer ${SECRET}"}}]
clients: [{name: "${SECRET}", key: "${SECRET}", user_jwt_secret: "${SECRET}"}]
cluster: {url: "redis://${HOST}"}
sync: {url: "${HOST}:2"}
pipelines:
  p:
    steps:
      - {name: a, url: "http://${HOST}/find", headers: {X-Token: "${SECRET}"}, body: "${HOST}"}
      - {name: b, model: m, prompt: "Costs ${PRICE}", options: {stop: ["${END}"]}}
""")
    (backend,), (client,) = settings.backends, settings.clients
    assert (backend.name, backend.headers) == ("gpu-7:1", {"x-token": "Bearer s3/cr@t"})
    assert (client.name, client.key, client.user_jwt_secret) == ("${SECRET}", "s3/cr@t", "s3/cr@t")
    assert (settings.cluster.url, settings.sync.url.host) == ("redis://gpu-7", "gpu-7")
    service, model = settings.pipelines["p"].steps
    assert (service.url.address.host, service.headers) == ("gpu-7", {"x-token": "s3/cr@t"})
    assert model.options == {"stop": ["${END}"]}


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ('"${BOT_KEY}"', r"clients\[0\].key: the variable BOT_KEY is not set"),
        ('"${BOT_KEY:-guess}"', "nothing else in the braces"),
        ("${BOT_KEY}", "needs quotes"),
    ],
)
def test_a_variable_that_gives_no_key_is_an_error(key, cause):
    with pytest.raises(SettingsError, match=cause):
        load(f"clients: [{{name: bot, key: {key}}}]")


def test_a_key_that_looks_like_a_variable_gets_a_warning():
    (warning,) = load("clients: [{name: bot, key: $BOT_KEY, admin: true}]").warnings
    assert "${NAME}" in warning


def test_settings_may_be_pasted_with_their_fence():
    assert load(f"\n```yaml\n{YAML}```\n\n") == load(YAML)


def test_a_name_may_have_a_joined_emoji_but_nothing_invisible():
    name = "dev \N{WOMAN}\N{ZERO WIDTH JOINER}\N{PERSONAL COMPUTER}"
    assert load(f"clients: [{{name: {name}, key: k}}]").clients[0].name == name
    with pytest.raises(SettingsError, match=r"invisible character U\+200D"):
        load("clients: [{name: a\N{ZERO WIDTH JOINER}b, key: k}]")


def test_a_step_in_another_alphabet_is_told_which_letters_it_may_have():
    with pytest.raises(SettingsError, match="letters A to Z"):
        load("pipelines: {p: {steps: [{name: итог, model: m}]}}")


@pytest.mark.parametrize(
    "lines",
    [
        'CORRAL_CLIENTS="[{"name": "a", "key": "secret"}]"',
        'CORRAL_CLIENTS=\'[{"name": "a", "key": "secret"}]',
        'CORRAL_CLIENTS: [{"name": "a", "key": "secret"}]',
        'set CORRAL_CLIENTS=[{"name": "a", "key": "secret"}]',
        'OTHER=\'open\nCORRAL_CLIENTS=\'[{"name": "a", "key": "secret"}]\'',
    ],
    ids=range(5),
)
def test_a_broken_line_of_dotenv_does_not_turn_keys_off(lines):
    Path(".env").write_text(f"not ours # CORRAL_LISTEN\n\n{lines}\n")
    with pytest.raises(SettingsError, match=r"^\.env, line 3: CORRAL_CLIENTS cannot") as error:
        load_settings()
    assert "secret" not in str(error.value)


def test_a_number_is_one_wherever_json_is_sent_however_it_is_spelled():
    settings = load("""
backends: [{url: a, labels: [1.10, 1e3]}]
aliases: {default: {target: m, options: {temperature: 0.70, top_p: .9, min_p: 1e-5}}}
pipelines:
  p:
    steps:
      - {name: a, url: "http://a", body: {over: [0.50, 0.00001], text: ["0.50", 007, 1e999]}}
      - {name: b, model: m, options: {top_p: 0.90}, format: {minimum: -0.10}}
""")
    assert settings.backends[0].labels == {"1.10", "1e3"}
    assert settings.aliases["default"].options == {"temperature": 0.7, "top_p": 0.9, "min_p": 1e-5}
    service, model = settings.pipelines["p"].steps
    assert service.body["over"] == [0.5, 0.00001]
    assert [each.source for each in service.body["text"]] == ["0.50", "007", "1e999"]
    assert (model.options, model.format) == ({"top_p": 0.9}, {"minimum": -0.1})


@pytest.mark.parametrize("text", ["listen: me:secret@[::]:1", "sync: {listen: 'me:secret@:1'}"])
def test_a_password_to_listen_with_is_not_ignored(text):
    with pytest.raises(SettingsError, match="listen: a password here protects nothing") as error:
        load(text)
    assert "secret" not in str(error.value)


def test_a_variable_fills_an_origin(monkeypatch):
    monkeypatch.setenv("CHAT", "chat.lab")
    assert load('allowed_origins: ["https://${CHAT}"]').allowed_origins == ("https://chat.lab",)


@pytest.mark.parametrize(
    "text",
    [
        "clients: [{name: a, key: “secret”}]",
        "backends: [{url: a, models: [“qwen3:*”]}]",
        "backends: [{url: a, labels: [\u2018gpu\u2019]}]",
        "allowed_origins: [„https://chat.lab“]",
    ],
)
def test_curly_quotes_do_not_become_part_of_a_value(text):
    with pytest.raises(SettingsError, match="curly quotes") as error:
        load(text)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("client", "message"),
    [
        ("name: a\n  key: !secret", "line 3: a value that starts with ! or * needs quotes"),
        ("name: a\n  key: !secret!x", "line 3: a value that starts with ! or * needs quotes"),
        ("name: a\n  key: *secret", "line 3: a value that starts with ! or * needs quotes"),
        ("{name: a, key:secret}", "clients[0].key: write a colon and a space"),
        ("{name: a, key=secret}", "clients[0].key: write a colon and a space"),
    ],
)
def test_a_key_that_yaml_misreads_is_not_shown(client, message):
    with pytest.raises(SettingsError) as error:
        load(f"clients:\n- {client}")
    assert message in str(error.value)
    assert "secret" not in str(error.value)


def test_a_hook_may_run_true():
    settings = load("backends: [{url: a, wake: {command: [ssh, -p, 22, desk, true]}}]")
    assert settings.backends[0].wake.command == ("ssh", "-p", "22", "desk", "true")


@pytest.mark.parametrize(
    "text", ["conversations: {max_age: 6M}", "state: {usage_max_age: 6M, history_max_age: 1 M}"]
)
def test_an_age_in_months_is_not_read_as_minutes(text):
    with pytest.raises(SettingsError, match="minutes or months"):
        load(text)
    assert load("queue: {timeout: 6M}").queue.timeout == 360
