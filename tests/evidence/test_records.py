import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from fucina.errors import FormatError
from fucina.evidence.check import Result
from fucina.evidence.contention import Contention
from fucina.evidence.records import Machine, Record, without_folders
from fucina.evidence.workload import Subject
from tests.evidence import qualification
from tests.evidence.qualification import read_record

ROOT = Path(__file__).parents[2]
KERNEL = Result("llm", "product", "kernel", {}, "passed")
WHOLE = replace(KERNEL, scope="whole model")
H100 = Machine("cuda", "H100", "CUDA 13.0", "NVRTC")


def cells(*records):
    loaded = {f"{i}.json": json.loads(record.to_json()) for i, record in enumerate(records)}
    rows = [line.strip("| ").split(" | ") for line in qualification.table(loaded).splitlines()[2:]]
    return {
        (job, backend): [cell for cell in rest if cell != "no record"]
        for job, backend, *rest in rows
        if set(rest) != {"no record"}
    }


def check(machine, *results, scope="whole model", variants=None, name="tiny"):
    subject = Subject(name, "real")
    return Record("check", scope, machine, {"llm": variants or {}}, subject, results)


def test_a_record_qualifies_its_own_job_and_backend_alone(one_thread):
    table = cells(check(Machine.of(one_thread), KERNEL, WHOLE))
    assert list(table) == [("Language models", "cpu")]
    assert table["Language models", "cpu"][2] == "[tiny: passed](0.json)"
    vulkan = cells(check(Machine("vulkan", "lavapipe", "Mesa", ""), KERNEL))
    assert list(vulkan) == [("Language models", "vulkan")]


@pytest.mark.parametrize("api", ["Metal", "Vulkan", "Vulkan, in software"])
def test_each_api_of_webgpu_has_its_own_row_and_so_has_software(api):
    machine = Machine("webgpu", f"A GPU through Metal through {api}", "A driver", "wgpu")
    assert list(cells(check(machine, KERNEL))) == [("Language models", f"webgpu through {api}")]


def test_an_adapter_qualifies_the_row_of_what_it_is(webgpu):
    row = f"webgpu through {webgpu.api}" + ", in software" * ("llvmpipe" in webgpu.name)
    assert list(cells(check(Machine.of(webgpu), KERNEL))) == [("Language models", row)]


def test_a_simulator_qualifies_nothing(simulated):
    machine = Machine.of(simulated)
    timed = Record(
        "bench", "whole model", machine, {"llm": {}}, Subject("x", "real"), {}, Contention()
    )
    assert machine.backend == "cuda"
    assert cells(check(machine, KERNEL, WHOLE), timed) == {}
    assert len(cells(check(H100, KERNEL, WHOLE), replace(timed, machine=H100))) == 1


def test_compiling_qualifies_no_kernel():
    compiled = replace(KERNEL, outcome="compiled", scope="compiled only")
    table = cells(
        check(Machine("cuda", "none; for sm_90", None, ""), compiled, scope="compiled only")
    )
    assert table == {("Language models", "cuda"): ["[sm_90: all 1 cases compiled](0.json)"]}


@pytest.mark.parametrize("outcome", ["failed", "could not run", "compiled"])
def test_only_passed_counts_and_a_later_record_replaces_an_earlier(outcome):
    good = replace(check(H100, KERNEL, WHOLE), date="2020-01-01T00:00:00Z")
    (row,) = cells(check(H100, replace(KERNEL, outcome=outcome), WHOLE), good).values()
    assert row[1:] == [
        "[H100: NOT passed: only 1 of 2 cases](0.json)",
        "[tiny: NOT passed](0.json)",
    ]


def test_an_edited_kernel_does_not_qualify_the_shipped_one():
    assert cells(check(H100, KERNEL, variants={"product source": "mine.cu"})) == {}


def test_a_name_cannot_add_a_cell_or_a_link():
    (row,) = cells(check(H100, WHOLE, name="a | [b](c) <i>")).values()
    assert row[2] == "[a &#124; &#91;b&#93;(c) &#60;i&#62;: passed](0.json)"


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "not JSON"), ("[]", "not a record"), ('{"format": "fucina record", "version": 2}', "2")],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "x.json").write_text(content)
    with pytest.raises(FormatError, match=message):
        read_record(tmp_path / "x.json")


def test_messages_lose_their_folders():
    text = r"In /home/ada/.cache/unit.c:3, from C:\Users\ada\x.h: 3/4 of 2 GB/s"
    assert without_folders(text) == "In unit.c:3, from x.h: 3/4 of 2 GB/s"


def test_the_table_in_the_docs_is_that_of_the_committed_records():
    page = ROOT / "docs" / "evidence.md"
    mend = "python -m tests.evidence.qualification records docs/evidence.md"
    assert page.read_text(encoding="utf-8") == qualification.with_table(page, ROOT / "records"), (
        mend
    )


def test_committed_records_come_from_a_clean_commit_and_name_no_path():
    for path in (ROOT / "records").glob("*.json"):
        assert not (read_record(path)["fucina"]["commit"] or "").endswith("+edits"), path
        assert not re.search(r'[" ]/\w+/', path.read_text()), path


@pytest.mark.parametrize("backend", ["cpu", "cuda", "webgpu"])
@pytest.mark.parametrize("job", qualification.JOBS)
def test_committed_records_check_and_time_both_jobs(backend, job):
    records = map(read_record, (ROOT / "records").glob("*.json"))
    own = [r for r in records if r["machine"]["backend"] == backend and job in r["variants"]]
    kinds = {record["kind"] for record in own if record["machine"]["driver"]}
    assert "check" in kinds
    assert kinds & {"profile", "audit"}
