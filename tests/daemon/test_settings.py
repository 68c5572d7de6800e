import pytest

from gpumond.daemon.selection import select
from gpumond.daemon.settings import DaemonSettings, load_settings
from gpumond.model.errors import SettingError
from gpumond.model.samples import Gpu
from tests.standins.driver import uuid_of

GPUS = [Gpu(index, uuid_of(index)) for index in range(4)]
CONFIG = 'gpus = [0, 1]\ninterval = "2s"\nkeep = "90d"\nmax-size = "10GB"\nwait = true\n'


def chosen(text):
    return [gpu.index for gpu in select(load_settings({"gpus": text}).gpus, GPUS)]


def test_the_defaults(tmp_path):
    assert load_settings({}) == DaemonSettings(tmp_path / "runs", None, 5.0, "auto")


@pytest.mark.parametrize(
    ("text", "indices"),
    [
        *[(text, [0, 1]) for text in ("0,1", "0, 1", " 1 0 ", "0,1,", "1,0,1", "0 - 1", [0, "1"])],
        *[(text, [0, 1, 2, 3]) for text in ("0-3", "all", "ALL", "0-1,1-3", range(4))],
        *[(text, [2]) for text in (2, uuid_of(2), uuid_of(2).upper(), uuid_of(2).lower())],
        *[(text, [2]) for text in (uuid_of(2)[4:], "GPU-02ab", f"2,{uuid_of(2)}")],
    ],
)
def test_gpus_as_people_type_them(text, indices):
    assert chosen(text) == indices


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("7", "GPU 7 not found; this machine has 0-3. Change --gpus."),
        ("0,7", "GPU 7 not found"),
        ("GPU-ff", "GPU-ff not found"),
        ("GPU-0", "the start of 4 UUIDs"),
        ("3-1", "backwards"),
        ("MIG-abc", "MIG instance"),
        *[(text, "names no GPU") for text in ("", ",")],
        *[(text, "not a list of GPUs") for text in ("-1", "one", "0.5", "0;1", "0-99999999999")],
    ],
)
def test_bad_gpus_get_a_clear_line(text, message):
    with pytest.raises(SettingError, match=message):
        chosen(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("5", 5),
        ("0.5", 0.5),
        (".1", 0.1),
        ("500ms", 0.5),
        ("100ms", 0.1),
        (" 5 S", 5),
        ("1m", 60),
        ("1h", 3600),
        (2, 2),
    ],
)
def test_intervals_as_people_type_them(text, seconds):
    assert load_settings({"interval": text}).interval_s == seconds


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *[
            ("interval", t)
            for t in ("nan", "inf", "1e999", "0", "-5", "0.05", "99ms", "2d", "", "0,5", True)
        ],
        *[("keep", text) for text in ("90", "6m", "0d", "3 months")],
        *[("max_size", text) for text in ("10", "1KB", "10 GiGs")],
        ("duration", "0"),
        ("source", "replay"),
        ("wait", "maybe"),
    ],
)
def test_a_bad_value_is_named_with_its_flag(key, text):
    with pytest.raises(SettingError) as caught:
        load_settings({key: text})
    assert str(caught.value).startswith(f"--{key.replace('_', '-')} {text!r} is")


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_text(CONFIG)
    monkeypatch.setenv("GPUMOND_CONFIG", "c.toml")
    monkeypatch.setenv("GPUMOND_INTERVAL", "3")
    monkeypatch.setenv("GPUMOND_MAX_SIZE", "1GiB")
    monkeypatch.setenv("GPUMOND_KEEP", "")
    settings = load_settings({"interval": "4", "wait": False, "gpus": None})
    assert settings == DaemonSettings(
        tmp_path / "runs", (0, 1), 4, keep_s=90 * 86_400, max_bytes=2**30
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_saved_on_windows_work(tmp_path, encoding, newline):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/c.toml").write_text(CONFIG + 'logdir = "логи"\n', encoding, newline=newline)
    assert load_settings({}, "etc/c.toml") == DaemonSettings(
        tmp_path / "etc/логи", (0, 1), 2, wait=True, keep_s=90 * 86_400, max_bytes=10**10
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"intervall = 5", "no setting 'intervall'. Did you mean 'interval'?"),
        (b"zzz = 5", "There are: logdir, gpus"),
        (b"[gpumond]\ninterval = 5", "go at the top level"),
        (b"keep = 90d", "not valid TOML.*line 1.*'keep = 90d'.*in quotes"),
        ("\nwait =\xa0true".encode(), r"line 2.*'wait =\\xa0true'"),
        (b"interval = 0", "c.toml: interval = 0 is out of range"),
        (b"logdir = 5", "is not a path"),
        (b'max_size = "1GB"\nmax-size = "2GB"', "set twice"),
        (b'logdir = "\xe9"', "not UTF-8"),
        (None, "Cannot read c.toml: No such file"),
    ],
)
def test_a_bad_file_gets_a_clear_line(tmp_path, content, message):
    if content:
        (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(SettingError, match=message):
        load_settings({}, "c.toml")
