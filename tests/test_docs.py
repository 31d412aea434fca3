"""The manual against the code."""

import dataclasses
import re
import typing

from ds_train.config.schema import Config
from tests.support.jobs import ROOT, lines, train


def keys(section, prefix=""):
    for field in dataclasses.fields(section):
        kind = typing.get_type_hints(section)[field.name]
        inner = [
            candidate
            for candidate in (kind, *typing.get_args(kind))
            if getattr(candidate, "__module__", "") == Config.__module__
        ]
        if not prefix and inner and field.name != "init_from":
            yield from keys(inner[0], f"{field.name}.")
        else:
            yield prefix + ("type" if field.metadata.get("inline") else field.name)


def test_the_reference_lists_exactly_the_keys_of_the_schema():
    table = (ROOT / "docs/config.md").read_text().partition("## Keys")[2].partition("\n## ")[0]
    listed = [
        key
        for cell in re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
        for key in re.findall(r"`(.*?)`", cell)
    ]
    assert sorted(listed) == sorted(keys(Config))


def test_the_example_task_learns(run, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/own_task.md").read_text(), re.DOTALL)[1]
    (tmp_path / "forecast.py").write_text(code)
    config = dict(
        custom_imports=["forecast"],
        task=dict(type="Forecast"),
        data=dict(train=dict(type="Waves"), val=dict(type="Waves"), batch_size=50, micro_batch_size=50),
        optim=dict(type="AdamW", lr=0.01),
        train=dict(length="3_epochs"),
    )
    train(config, run, "data.num_workers=0").ok()
    assert lines(run)[-1]["val/error"] < lines(run)[0]["val/error"] / 20


def test_task_py_lists_every_hook_that_the_core_looks_for():
    owners = r"dataset|data|task|block|layer|[\w.]*factory"
    lookup = rf'(?:(?:get|has)attr\((?:{owners})|modules_marked\([\w.]+), "(\w+)"'
    source = "".join(path.read_text() for path in (ROOT / "ds_train").rglob("*.py"))
    hooks = set(re.findall(lookup, source))
    assert {"collate", "complete_arguments", "data_dependent", "recompute_cheap_ops"} <= hooks
    listed = set(re.findall(r"^    (\w+)", (ROOT / "ds_train/task.py").read_text(), re.MULTILINE))
    assert hooks <= listed


def test_every_link_of_the_manual_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            linked = page.parent / target if target else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), (page.name, target, anchor)
