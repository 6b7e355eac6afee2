import logging

import pytest

from fucina.errors import FormatError, InputError
from fucina.evidence import stored
from fucina.evidence.variants import MAX_SOURCE_BYTES, Choices, Risk
from fucina.evidence.workload import Job
from tests.evidence.model import VirtualDevice, stage

STAGES = [stage("sort", "device", "host"), stage("blend", "f32", "f16", risk=Risk.LOWER_PRECISION)]
JOB = Job("splat", lambda backend: STAGES, lambda backend: ())
SOURCE = "// Caffè\nKERNEL void sort() {}\n"


def flagged(*flags):
    return Choices(STAGES).with_flags(flags, "cpu")


def test_flags_choose_and_the_risk_is_that_of_what_differs():
    assert flagged("sort=host", " blend = f16", "sort=device").described() == {
        "sort": "device",
        "blend": "f16",
    }
    assert flagged("sort=host").risk_against(flagged()) is Risk.SAME_BITS
    assert flagged().risk_against(flagged("blend=f16")) is Risk.LOWER_PRECISION
    assert flagged("blend=f16", "sort=host").risk_against(flagged("blend=f16")) is Risk.SAME_BITS


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("sort", "stage=name or stage=FILE"),
        ("=host", "stage=name or stage=FILE"),
        ("srot=host", "the stages are sort, blend, not 'srot'"),
        ("sort=fast", "are device, host, not 'fast'"),
        ("sort=mine.cu", "is a .c file"),
        ("sort=missing.c", "no file missing.c"),
    ],
)
def test_a_bad_flag_is_refused(flag, message):
    with pytest.raises(InputError, match=message):
        flagged(flag)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_kernel_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (path := tmp_path / "my sort.c").write_bytes(SOURCE.replace("\n", ending).encode(encoding))
    choices = flagged(f"sort={path}")
    assert choices.edits["sort"].text == SOURCE
    assert choices.risk_against(flagged()) is Risk.REORDERED_SUMS
    assert str(tmp_path) not in str(choices.described())
    with pytest.raises(InputError, match="no such kernel runs here"):
        choices.require_kernels({"blend"})


@pytest.mark.parametrize("content", [b"", b"\x7fELF\0", b" " * MAX_SOURCE_BYTES + b"x"], ids=len)
def test_a_file_that_is_no_kernel_is_refused(tmp_path, content):
    (path := tmp_path / "sort.c").write_bytes(content)
    with pytest.raises(InputError, match=r"not .* kernel"):
        flagged(f"sort={path}")


@pytest.fixture
def devices(monkeypatch, tmp_path):
    monkeypatch.setenv("FUCINA_HOME", str(tmp_path))
    one, other = VirtualDevice(None), VirtualDevice(None)
    other.name = "another"
    return one, other


def test_stored_choices_belong_to_one_device_and_job_and_yield_to_flags(devices):
    one, other = devices
    stored.store(JOB, other, {"blend": "f16"})
    assert stored.store(JOB, one, {"sort": "host", "blend": "f32"}) == {"sort": "host"}
    assert stored.store(JOB, one, {}) == {"sort": "host"}
    assert stored.choose("splat", STAGES, one)["sort"] == "host"
    assert stored.choose("splat", STAGES, one, ["sort=device"])["sort"] == "device"
    assert stored.choose("llm", STAGES, one).names == {}
    assert (stored.reset(one), stored.reset(one)) == (True, False)
    assert stored.choose("splat", STAGES, one).names == {}
    assert stored.choose("splat", STAGES, other).names == {"blend": "f16"}


def test_a_stored_variant_that_is_gone_is_passed_over(devices, caplog):
    stored.store(JOB, devices[0], {"sort": "host", "blend": "f16"})
    with caplog.at_level(logging.WARNING):
        assert stored.choose("splat", STAGES[1:], devices[0]).names == {"blend": "f16"}
    assert "sort=host" in caplog.text


@pytest.mark.parametrize(
    "content",
    ["", "[]", "[" * 10**5, '{"version": 2, "devices": {}}', '{"version": 1, "devices": {"a": 1}}'],
    ids=len,
)
def test_an_unreadable_store_stops_no_run_and_is_not_overwritten(devices, caplog, content):
    stored.store(JOB, devices[0], {})
    stored._path().write_text(content)
    assert stored.choose("splat", STAGES, devices[0]).names == {}
    assert "--reset" in caplog.text
    with pytest.raises(FormatError):
        stored.store(JOB, devices[0], {"sort": "host"})
    assert stored.reset(devices[0])
    assert stored._path().with_suffix(".unreadable").read_text() == content
    assert stored.store(JOB, devices[0], {"sort": "host"})
