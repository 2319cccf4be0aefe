import codecs

import pytest

from api.server.settings import Settings, load_settings
from router.errors import CannotStart
from tests.support.tools import ROOT

YAML = """\
# A fleet
port: 9000
hold: false
admin_key: 0123
state-dir: state
workers:
  - 127.0.0.1:8000/v1
  - {id: 7, model: no, events: ["tcp://127.0.0.1:5557"], block_size: 32}
"""


def from_file(tmp_path, content, **flags):
    file = tmp_path / "settings.yaml"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_settings(flags, file)


def test_the_file_is_read_as_it_was_typed(tmp_path):
    settings = from_file(tmp_path, YAML)
    assert (settings.port, settings.hold, settings.admin_key[0].get_secret_value()) == (
        9000,
        False,
        "0123",
    )
    assert [(w.name, w.url, w.model) for w in settings.workers] == [
        ("127.0.0.1:8000", "http://127.0.0.1:8000", None),
        ("7", None, "no"),
    ]
    assert "0123" not in repr(settings)


@pytest.mark.parametrize(
    "saved",
    [
        YAML.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + YAML.encode(),
        YAML.encode("utf-16"),
        YAML.rstrip().encode(),
    ],
    ids=["CRLF", "BOM", "UTF-16", "no last newline"],
)
def test_how_the_file_was_saved_does_not_matter(tmp_path, saved):
    assert from_file(tmp_path, saved) == from_file(tmp_path, YAML)


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KVROUTER_PORT", "9001")
    monkeypatch.setenv("KVROUTER_WORKERS", "http://127.0.0.1:1, [::1]:2")
    assert from_file(tmp_path, YAML).port == 9001
    assert [w.name for w in from_file(tmp_path, YAML).workers] == ["127.0.0.1:1", "[::1]:2"]
    assert from_file(tmp_path, YAML, port="9002").port == 9002
    monkeypatch.setenv("KVROUTER_CONFIG", str(tmp_path / "settings.yaml"))
    assert load_settings({}, None).hold is False


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("polcy: overlap", "Did you mean `policy`"),
        ("policy: best", "balanced"),
        ("port: 70000", "`port`"),
        ("port: 1\nport: 2", "line 2: `port` is set twice"),
        ("workers:\n\t- a", "Indent with spaces"),
        ("api_key:s3cret", "a space after each colon"),
        ('api_key: "s3cret', "line 1"),
        ("api_key: s3cret word", "`api_key`"),
        ("workers: [{url: a, evnts: b}]", "workers.0.evnts"),
        ("workers: [{id: a, model: m}, {id: a, model: n}]", "both called 'a'"),
        ("max_wait_seconds: nan", "max_wait_seconds"),
        (b"model: caf\xe9", "UTF-8"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_shown(tmp_path, content, cause):
    with pytest.raises(CannotStart) as refusal:
        from_file(tmp_path, content)
    assert cause in str(refusal.value)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("KVROUTER_PORT", "tcp://127.0.0.1:80", "enableServiceLinks"),
        ("KVROUTER_API_KY", "k", "KVROUTER_API_KEY"),
    ],
)
def test_a_mistaken_variable_is_named(monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    with pytest.raises(CannotStart, match=cause):
        load_settings({}, None)


def test_other_service_links_do_no_harm(monkeypatch):
    for name in ("PORT", "SERVICE_HOST", "PORT_80_TCP_ADDR", "REDIS_PORT"):
        monkeypatch.setenv(f"KVROUTER_{name}", "tcp://127.0.0.1:80")
    assert load_settings({"port": "1"}, None).port == 1


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []


def test_a_no_break_space_is_named(tmp_path):
    (tmp_path / "settings.yaml").write_bytes("policy:\xa0balanced\nport: 1\n".encode())
    with pytest.raises(CannotStart, match="no-break spaces"):
        load_settings({}, tmp_path / "settings.yaml")


def test_every_given_key_is_kept(tmp_path, monkeypatch):
    def keys(content, **flags):
        return [key.get_secret_value() for key in from_file(tmp_path, content, **flags).api_key]

    assert keys("api_key: [old, 012]") == ["old", "012"]
    assert keys("", api_key=["old", "new\n"]) == ["old", "new"]
    monkeypatch.setenv("KVROUTER_API_KEY", "a,b\r\n[c]\r\n")
    assert keys("") == ["a,b", "[c]"]


@pytest.mark.parametrize("content", ["api_key: ''", "api_key: [a, '']"])
def test_an_empty_key_in_the_file_is_refused(tmp_path, content):
    with pytest.raises(CannotStart, match=r"api_key.*empty"):
        from_file(tmp_path, content)


@pytest.mark.parametrize("content", ["api_key:", "api_key: []"])
def test_a_key_without_a_value_in_the_file_starts_with_a_warning(tmp_path, caplog, content):
    assert from_file(tmp_path, content).empty_api_key == "`api_key` in the settings file"
    assert "`api_key` in the settings file is empty" in caplog.text


def test_an_empty_variable_starts_with_a_warning(monkeypatch, caplog):
    for name in ("API", "ADMIN", "INGEST", "WORKER"):
        monkeypatch.setenv(f"KVROUTER_{name}_KEY", "")
    assert load_settings({}, None).empty_api_key == "KVROUTER_API_KEY"
    assert load_settings({"api_key": ["k"]}, None).empty_api_key is None
    for name in ("API", "ADMIN", "INGEST", "WORKER"):
        assert f"KVROUTER_{name}_KEY is empty" in caplog.text
