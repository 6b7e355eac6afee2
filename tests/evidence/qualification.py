"""The table of what is qualified where. It is made from records, and from nothing else.

python -m tests.evidence.qualification records docs/evidence.md
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fucina.errors import FormatError
from fucina.evidence.records import FORMAT, FORMAT_VERSION

JOBS = {"llm": "Language models", "splat": "Splats"}
_ROWS = ("cpu", "cuda", "webgpu through Vulkan", "webgpu through Metal")
_COLUMNS = ("Compiles", "Kernels", "Whole model", "Timed")
_BEGIN, _END = "<!-- The table below is generated. -->", "<!-- The table above is generated. -->"


@dataclass(frozen=True)
class _Claim:
    column: str
    text: str
    supersedes: tuple[str, ...]
    """A later claim with the same words here replaces an earlier one."""


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}") from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise FormatError(f"{path} is not a record of fucina's.")
    if (version := record.get("version")) != FORMAT_VERSION:
        raise FormatError(f"{path} has version {version!r}; this release reads {FORMAT_VERSION}.")
    return record


def table(records: Mapping[str, dict[str, Any]]) -> str:
    """`records` are keyed by their links. A record speaks for its own backend alone."""
    backends = dict.fromkeys([*_ROWS, *map(_row, records.values())])
    lines = [f"| Job | Backend | {' | '.join(_COLUMNS)} |", "|---" * (2 + len(_COLUMNS)) + "|"]
    for job, title in JOBS.items():
        for backend in backends:
            cells: dict[str, dict[tuple[str, ...], str]] = {column: {} for column in _COLUMNS}
            for link, record in sorted(records.items(), key=lambda item: item[1]["date"]):
                if _row(record) == backend:
                    for claim in _claims(record, job):
                        cells[claim.column][claim.supersedes] = f"[{_plain(claim.text)}]({link})"
            if cells["Kernels"] and not cells["Compiles"]:
                cells["Compiles"][()] = "see Kernels"
            shown = ("<br>".join(cell.values()) or "no record" for cell in cells.values())
            lines.append(f"| {title} | {backend} | {' | '.join(shown)} |")
    return "\n".join(lines)


def with_table(page: Path, folder: Path) -> str:
    """Return a page's text, with the table of the records in `folder` between its markers."""
    before, begins, rest = page.read_text(encoding="utf-8").partition(_BEGIN)
    _, ends, after = rest.partition(_END)
    if not (begins and ends):
        raise FormatError(f"{page} lacks the lines {_BEGIN} and {_END}.")
    records = {
        Path(os.path.relpath(path, page.parent)).as_posix(): read_record(path)
        for path in sorted(folder.glob("*.json"))
    }
    return f"{before}{_BEGIN}\n\n{table(records)}\n\n{_END}{after}"


def _row(record: dict[str, Any]) -> str:
    """An adapter's name ends with its API, and with whether it is software. Each has a row."""
    backend, hardware = record["machine"]["backend"], record["machine"]["hardware"]
    api = f" through {hardware.rpartition(' through ')[2]}" if backend == "webgpu" else ""
    return _plain(backend + api)


def _claims(record: dict[str, Any], job: str) -> Iterator[_Claim]:
    variants, machine, subject = record["variants"].get(job), record["machine"], record["subject"]
    if variants is None or any(key.endswith(" source") for key in variants):
        return  # It is of another job, or of a kernel that is not the shipped one.
    hardware, real = machine["hardware"], machine["driver"] is not None
    name = subject and subject["name"] + ", random weights" * (subject["weights"] != "real")
    if record["kind"] != "check":
        if real:
            doubt = " (contended)" * record["contention"]["contended"]
            text = f"{record['kind']} of {name}{doubt}"
            yield _Claim("Timed", text, (hardware, record["kind"], name))
        return
    results = [result for result in record["results"] if result["job"] == job]
    if record["scope"] == "compiled only":
        target = hardware.rpartition(" ")[2]
        yield _Claim("Compiles", f"{target}: {_tally(results, 'compiled')}", (hardware,))
    elif real:
        # A model's own cases come with the shipped ones, so any failure counts against both.
        yield _Claim("Kernels", f"{hardware}: {_tally(results, 'passed')}", (hardware,))
        if any(result["scope"] == "whole model" for result in results):
            passed = all(result["outcome"] == "passed" for result in results)
            text = f"{name}: {'passed' if passed else 'NOT passed'}"
            yield _Claim("Whole model", text, (hardware, name, str(subject["settings"])))


def _tally(results: list[dict[str, Any]], good: str) -> str:
    count = sum(result["outcome"] == good for result in results)
    if results and count == len(results):
        return f"all {count} cases {good}"
    return f"NOT {good}: only {count} of {len(results)} cases"


def _plain(text: str) -> str:
    """Keep a name from being read as Markdown or HTML."""
    return "".join(f"&#{ord(c)};" if c in "\\`*[]<>|&\n" else c for c in text)


if __name__ == "__main__":
    records_folder, docs_page = map(Path, sys.argv[1:])
    docs_page.write_text(with_table(docs_page, records_folder), encoding="utf-8")
