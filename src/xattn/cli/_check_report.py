"""The tables that `xattn check` prints."""

import math
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from xattn._text import one_line
from xattn.cli._console import make_table
from xattn.conformance._report import Report, Result, findings, merge_gaps
from xattn.conformance._runner.shape import SHORT

_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "unsupported": "dim"}
_NAMES = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX"}
# The check behind each column of the matrix. A narrow terminal has room for the comparisons only.
_COMPARISONS = {"vs float64": "promise", "vs backends": "agreement"}
_PROBES = {"leak": "leak", "row sums": "distribution", "scale": "scale", "gradients": "gradients"}


def print_reports(console: Console, mode: str, reports: Sequence[Report], passed: bool) -> None:
    printers = {"xattn": _print_matrix, "peers": _print_peers, "target": _print_targets}
    printers[mode](console, reports)
    places = dict.fromkeys(f"{report.device} ({report.hardware})" for report in reports)
    _say(console, "\n" + ", ".join(f"{name} {found}" for name, found in versions(reports).items()))
    _say(console, f"on {', '.join(map(one_line, places))}, seed {reports[0].seed}")

    results = [result for report in reports for result in report.results]
    counts = {status: sum(result.status == status for result in results) for status in _STYLES}
    gaps, style = f"not checked: {'; '.join(not_checked(reports))}", "pass" if passed else "fail"
    if mode == "xattn":
        _say(console, gaps, "unsupported")
        _say(console, f"\n{_plain_verdict(reports, counts)}", style)
        return
    words = ("passed", "warned", "failed", "unsupported")
    tally = ", ".join(f"{n} {word}" for n, word in zip(counts.values(), words, strict=True) if n)
    _say(console, f"{style.upper()}: {tally}; {gaps}", style)


def _plain_verdict(reports: Sequence[Report], counts: dict[str, int]) -> str:
    """The last line that a new user sees."""
    if counts["fail"]:
        failed = f"{_checks(counts['fail'])} failed, as shown above"
        return f"FAIL: xattn does not work as it should on this machine. {failed}."
    *others, last = dict.fromkeys(_NAMES[report.backend] for report in reports)
    backends = f"{', '.join(others)} and {last}" if others else last
    tally = f"{_checks(counts['pass'])} passed"
    if counts["warn"]:
        tally += f", and {counts['warn']} gave the warnings above"
    return f"PASS: xattn works on this machine, with {backends}. {tally}."


def _checks(count: int) -> str:
    return "1 check" if count == 1 else f"{count} checks"


def versions(reports: Sequence[Report]) -> dict[str, str]:
    return {name: version for report in reports for name, version in report.versions.items()}


def not_checked(reports: Sequence[Report]) -> tuple[str, ...]:
    """What the reports leave unchecked. An item that not all share names those that do."""
    gaps: dict[str, list[str]] = {}
    for report in reports:
        name = report.name if report.backend in report.name else f"{report.backend} {report.name}"
        gaps.setdefault(one_line(name), []).extend(report.not_checked)
    merged = merge_gaps(gaps)
    # Where every run of a backend is listed, the backend's name is enough.
    for backend in dict.fromkeys(report.backend for report in reports):
        if len(runs := [name for name in gaps if name.startswith(f"{backend} ")]) > 1:
            merged = tuple(item.replace(", ".join(runs), backend) for item in merged)
    return merged


def _print_matrix(console: Console, reports: Sequence[Report]) -> None:
    columns = _PROBES | _COMPARISONS if console.width >= 130 else _COMPARISONS
    rows: list[Sequence[str | Text]] = []
    for report in reports:
        by_check = {result.check: result for result in report.results}
        cell = [report.backend, report.results[0].dtype, report.name]
        margins = [_margin(by_check.get(check)) for check in columns.values()]
        rows.append([*cell, _status(report.results, "n/a"), *margins])
    _say(console, "xattn, causal, with and without its options: worst error / tolerance\n", "title")
    headers = ["backend", "dtype", "implementation", "result", *columns]
    console.print(make_table(console, headers, rows))
    if any(_status(report.results).plain == "unsupported" for report in reports):
        _say(console, "\nn/a: the kernel does not take this backend, device or dtype")
    if measured := {report.backend: report for report in reports if report.entropy}:
        _print_entropy(console, measured.values())
        most = math.lgamma(SHORT + 1) / SHORT
        ceiling = f"The ceiling for {SHORT} causal rows is {most:.2f}, the mean of log(i + 1)."
        _say(console, f"\n{ceiling}")
    for report in reports:
        noted = [result for result in report.results if result.status != "unsupported"]
        _print_findings(console, noted, f"{report.backend}, {report.name}: ")


def _print_peers(console: Console, reports: Sequence[Report]) -> None:
    dtypes = dict.fromkeys(result.dtype for result in reports[0].results)
    topics = sorted({topic for report in reports for topic in report.conventions}, key=str.lower)
    rows: list[Sequence[str | Text]] = [
        [dtype, *(_status([r for r in report.results if r.dtype == dtype]) for report in reports)]
        for dtype in dtypes
    ]
    rows += [[topic, *(r.conventions.get(topic, "-") for r in reports)] for topic in topics]
    _say(console, "Causal attention, each against its own documented conventions\n", "title")
    console.print(make_table(console, ["finding", *(report.name for report in reports)], rows))
    for report in reports:
        _print_findings(console, report.results, f"{report.name}: ")


def _print_targets(console: Console, reports: Sequence[Report]) -> None:
    for report in reports:
        title = f"{one_line(report.name)} on {report.backend}"
        if report is not reports[0]:
            console.print()
        if report.failures:
            # Beside a failure, all else would only hide it.
            _say(console, title, "title")
            _print_findings(console, report.failures)
            continue
        dtypes = dict.fromkeys(result.dtype for result in report.results)
        cells = {(result.check, result.dtype): result for result in report.results}
        rows: list[Sequence[str | Text]] = [
            [check, *(_margin(cells.get((check, dtype))) for dtype in dtypes)]
            for check in dict.fromkeys(result.check for result in report.results)
        ]
        _say(console, f"{title}: worst error / tolerance\n", "title")
        console.print(make_table(console, ["check", *dtypes], rows))
        if report.conventions:
            console.print()
            console.print(make_table(console, ["convention", "found"], report.conventions.items()))
        if report.entropy:
            _print_entropy(console, [report])
        _print_findings(console, report.results)


def _print_entropy(console: Console, reports: Iterable[Report]) -> None:
    rows = [
        [report.backend, str(head_dim), f"{scaled:.2f}", f"{unscaled:.2f}"]
        for report in reports
        for head_dim, (scaled, unscaled) in report.entropy.items()
    ]
    _say(console, "\nMean row entropy in nats, for unit-variance q and k\n", "title")
    headers = ["backend", "D", "scaled", "unscaled"]
    console.print(make_table(console, headers, rows, numeric=[1, 2, 3]))


def _print_findings(console: Console, results: Iterable[Result], prefix: str = "") -> None:
    # The worst comes last, next to the verdict.
    for status, heading, body in reversed(findings(results)):
        _say(console, f"\n{prefix}{heading}", status)
        _say(console, body)


def _say(console: Console, text: str, style: str = "") -> None:
    console.print(text, style=(_STYLES | {"title": "bold"}).get(style), soft_wrap=True)


def _status(results: Sequence[Result], unsupported: str = "unsupported") -> Text:
    """The worst status. One unsupported form does not spoil a pass."""
    statuses = {result.status for result in results}
    if not statuses:
        return Text("-", "dim")  # A crash came first.
    status = next(s for s in ("fail", "warn", "pass", "unsupported") if s in statuses)
    return Text({"fail": "FAIL", "unsupported": unsupported}.get(status, status), _STYLES[status])


def _margin(result: Result | None) -> Text:
    if result is None:
        return Text("-", "dim")
    if result.status != "pass" or result.error is None or result.tolerance is None:
        return _status([result])
    return Text(f"{_short(result.error)} / {_short(result.tolerance)}", _STYLES["pass"])


def _short(number: float) -> str:
    return f"{number:.0e}".replace("e-0", "e-") if number else "0"
