"""Formats the findings of `ds-train scan` as text or as JSON."""

import dataclasses
from collections import Counter, defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from ds_train.commands.scan.command import Finding
from ds_train.data.finding import DOCUMENT
from ds_train.data.media.recording import VideoInfo
from ds_train.errors import first_few
from ds_train.monitor.logs import escape_undecodable_output

STATUSES = ("usable", "short", "broken")
SECTIONS = ("Broken", "Short", "Warnings", "Ignored", "decord disagrees", "Notes")
JSON_FIELDS = ("name", "status", "reason", "warnings", "notes", "decord")


def count_totals(findings: list[Finding]) -> dict[str, Any]:
    """Count the recordings of each status, and the frames and seconds of the usable ones."""
    usable = _usable_infos(findings)
    counts = {status: sum(finding.status == status for finding in findings) for status in STATUSES}
    frames, seconds = sum(info.frames for info in usable), sum(info.duration for info in usable)
    return {**counts, "frames": frames, "seconds": seconds}


def _usable_infos(findings: list[Finding]) -> list[VideoInfo]:
    return [finding.info for finding in findings if finding.status == "usable" and finding.info]


def to_json(findings: list[Finding], sheet: Path | None) -> dict[str, Any]:
    files, ignored = [], []
    for finding in findings:
        if finding.status == "ignored":
            ignored.append({"name": finding.name, "reason": finding.reason})
            continue
        entry = {key: getattr(finding, key) for key in JSON_FIELDS}
        if finding.info:
            entry |= dataclasses.asdict(finding.info) | {"duration": finding.info.duration}
        files.append(entry)
    return {
        "totals": count_totals(findings),
        "contact_sheet": sheet and str(sheet),
        "files": files,
        "ignored": ignored,
    }


def print_report(findings: list[Finding], sheet: Path | None) -> None:
    """Print the files that have problems, grouped by the kind of problem, and then the totals."""
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    names_by_note, documents = defaultdict(list), []
    for finding in findings:
        name = printable(finding.name)
        if finding.status == "ignored" and finding.reason == DOCUMENT:
            documents.append(name)
        elif finding.status != "usable":
            sections[finding.status.capitalize()].append(f"{name} {finding.reason}.")
        sections["Warnings"] += [printable(f"{finding.name} {warning}.") for warning in finding.warnings]
        if finding.decord:
            sections["decord disagrees"].append(f"{name} {finding.decord}.")
        for note in finding.notes:
            names_by_note[note].append(name)
    if documents:
        sections["Ignored"].append(f"Documents: {first_few(documents)}")
    sections["Notes"] = [f"{note}: {first_few(names)}" for note, names in names_by_note.items()]
    escape_undecodable_output()
    for title, lines in sections.items():
        if lines:
            print("\n  ".join([f"{title}:", *lines]), end="\n\n")
    total = count_totals(findings)
    print(", ".join(f"{total[status]:,} {status}" for status in STATUSES) + ".")
    if usable := _usable_infos(findings):
        print(f"Usable: {total['frames']:,} frames, {timedelta(seconds=round(total['seconds']))} long.")
        print(f"Sizes: {_most_common([f'{info.width}x{info.height}' for info in usable])}.")
        print(f"Rates: {_most_common([f'{info.fps:.4g} fps' if info.fps else 'none' for info in usable])}.")
    if sheet:
        print(f"Contact sheet: {sheet}")


def printable(name: str) -> str:
    """Return the text as it is or, if it has characters that cannot be printed, quoted and escaped."""
    return name if name.isprintable() else repr(name)


def _most_common(values: list[str]) -> str:
    return first_few([f"{value} ({count:,})" for value, count in Counter(values).most_common()])
