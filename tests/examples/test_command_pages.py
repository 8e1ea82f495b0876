"""The keywords, flags and JSON keys in the pages of `check` and `cost` are those of the code."""

import ast
import inspect
import json
import re
from dataclasses import fields

import pytest
from scripts import ROOT, read_table

from xattn.cli import main
from xattn.conformance import Example, Report, Result, check, check_causal
from xattn.conformance._models.noise import TOLERANCES
from xattn.conformance._runner.spec import FEATURES, REQUIREMENTS
from xattn.cost._count import Layer


def names(cell):
    return re.findall(r'`"?([\w-]+)"?`', cell)


def column(page, header):
    return [name for row in read_table(page, header) for name in names(row[header])]


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("function", "header"), [(check, "Keyword"), (check_causal, "Of `check_causal`")]
)
def test_every_keyword_has_its_default(function, header):
    documented = {}
    for row in read_table("conformance.md", header):
        text = row["Default"].strip("`")
        default = inspect.Parameter.empty if text == "required" else ast.literal_eval(text)
        documented |= dict.fromkeys(names(row[header]), default)
    parameters = inspect.signature(function).parameters.values()
    assert documented == {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def test_features_requirements_and_bounds():
    assert column("conformance.md", "Feature") == list(FEATURES)
    assert not [name for name in REQUIREMENTS if f'`"{name}"`' not in text_of("conformance.md")]
    (bounds,) = read_table("conformance.md", "float64 | float32")
    assert {dtype: float(bound) for dtype, bound in bounds.items()} == TOLERANCES


def test_a_reports_attributes():
    attributes = {field.name for field in fields(Report)} | {"passed"}
    assert set(column("conformance.md", "Attribute")) == attributes
    assert set(column("conformance.md", "Of an example")) == {x.name for x in fields(Example)}


def test_a_reports_json():
    result = Result("mask", "float32", "fail", example=Example(0, "", {}))
    report = Report("f", "numpy", "cpu", "", 0, (result,), entropy={64: (1.0, 0.5)}).to_dict()
    found = report, report["entropy"][0], report["results"][0], report["results"][0]["example"]
    assert [set(names(row["Keys"])) for row in read_table("check.md", "Object")] == [
        set(each) for each in found
    ]


def test_the_costs_json(capsys):
    assert main(["cost", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert set(column("cost.md", "Key")) == set(report)
    others = {field.name for field in fields(Layer)} - {*report["layers"][0], "left", "right"}
    assert set(column("cost.md", "Key of a layer")) == others


@pytest.mark.parametrize("command", ["check", "cost"])
def test_a_page_has_the_flags_of_its_command(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flag = re.compile(r"(?<![\w-])--([a-z][\w-]*)")
    real = set(flag.findall(capsys.readouterr().out))
    documented = set(flag.findall(text_of(f"{command}.md")))
    assert documented <= real
    # The flags that are keywords of `check` stand in its table.
    keywords = {name.replace("_", "-") for name in inspect.signature(check).parameters}
    assert real - documented <= {"help", "no-gradients"} | (
        keywords if command == "check" else set()
    )
