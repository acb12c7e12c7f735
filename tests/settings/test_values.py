import pytest

from app.settings.addresses import parse_address
from app.settings.units import parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("h", "http://h:11434"),
        ("h:1", "http://h:1"),
        ("http://h", "http://h:80"),
        ("HTTPS://H/", "https://h:443"),
        ("h:1/prefix/", "http://h:1/prefix"),
        ("::1", "http://[::1]:11434"),
        ("[::1]:5", "http://[::1]:5"),
        (":5", "http://127.0.0.1:5"),
        ("http://u:p@ss@h:1", "http://h:1"),
    ],
)
def test_addresses_are_spelled_as_ollama_host_is(text, url):
    assert parse_address(text).url == url


@pytest.mark.parametrize("text", ["", "h:99999", "h:x", "a b", "http://", "a..b", "h/?q"])
def test_bad_addresses(text):
    with pytest.raises(ValueError, match=r"expected|over|cannot"):
        parse_address(text)


def test_units():
    assert [*map(parse_duration, ["500ms", "30s", "10m", "2h", "30d", 1.5])] == [
        *(0.5, 30, 600, 7200, 2_592_000, 1.5)
    ]
    assert [*map(parse_size, ["64MiB", "64 mb", 64])] == [2**26, 64_000_000, 64]


@pytest.mark.parametrize("text", ["0", "1,000MB", "5mb junk", True, "-1", ""])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)
