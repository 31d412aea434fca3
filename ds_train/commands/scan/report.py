"""What `ds-train scan` has found, as text and as JSON."""

import dataclasses
from collections import Counter, defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from ds_train.commands.scan.command import Finding
from ds_train.data.finding import DOCUMENT
from ds_train.errors import first_few
from ds_train.monitor.logs import print_any_file_name

STATUSES = ("usable", "short", "broken")


def totals(findings: list[Finding]) -> dict[str, Any]:
    """Frames and seconds are those of the usable recordings."""
    counts: Counter[str] = Counter(each.status for each in findings)
    usable = [each.info for each in findings if each.status == "usable" and each.info]
    return {
        **{status: counts[status] for status in STATUSES},
        "frames": sum(info.frames for info in usable),
        "seconds": sum(info.duration for info in usable),
    }


def to_json(findings: list[Finding], sheet: Path | None) -> dict[str, Any]:
    files = [
        {name: getattr(each, name) for name in ("name", "status", "reason", "warnings", "notes", "decord")}
        | (dataclasses.asdict(each.info) | {"duration": each.info.duration} if each.info else {})
        for each in findings
        if each.status != "ignored"
    ]
    ignored = [
        {"name": found.name, "reason": found.reason} for found in findings if found.status == "ignored"
    ]
    return {
        "totals": totals(findings),
        "contact_sheet": sheet and str(sheet),
        "files": files,
        "ignored": ignored,
    }


def print_report(findings: list[Finding], sheet: Path | None) -> None:
    noted = defaultdict(list)
    for each in findings:
        for note in each.notes:
            noted[note].append(_plain(each.name))
    ignored = [found for found in findings if found.status == "ignored"]
    documents = [_plain(found.name) for found in ignored if found.reason == DOCUMENT]
    sections = {
        "Broken": [f"{_plain(each.name)} {each.reason}." for each in findings if each.status == "broken"],
        "Short": [f"{_plain(each.name)} {each.reason}." for each in findings if each.status == "short"],
        "Warnings": [_plain(f"{found.name} {warning}.") for found in findings for warning in found.warnings],
        "Ignored": [f"{_plain(found.name)} {found.reason}." for found in ignored if found.reason != DOCUMENT]
        + [f"Documents: {first_few(documents)}"] * bool(documents),
        "decord disagrees": [f"{_plain(each.name)} {each.decord}." for each in findings if each.decord],
        "Notes": [f"{note}: {first_few(names)}" for note, names in noted.items()],
    }
    print_any_file_name()
    for title, lines in sections.items():
        if lines:
            print("\n  ".join([f"{title}:", *lines]), end="\n\n")
    total = totals(findings)
    print(", ".join(f"{total[status]:,} {status}" for status in STATUSES) + ".")
    if usable := [each.info for each in findings if each.status == "usable" and each.info]:
        print(f"Usable: {total['frames']:,} frames, {timedelta(seconds=round(total['seconds']))} long.")
        print(f"Sizes: {_commonest([f'{info.width}x{info.height}' for info in usable])}.")
        print(f"Rates: {_commonest([f'{info.fps:.4g} fps' if info.fps else 'none' for info in usable])}.")
    if sheet:
        print(f"Contact sheet: {sheet}")


def _plain(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _commonest(values: list[str]) -> str:
    return first_few([f"{value} ({count:,})" for value, count in Counter(values).most_common()])
