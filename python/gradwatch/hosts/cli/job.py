"""What a job of several processes comes to, with each finding told once."""

from collections.abc import Hashable

from gradwatch.diagnose import processes
from gradwatch.format import types as fmt
from gradwatch.hosts.cli.workers import Result
from gradwatch.wording import listing, say, sentence


def is_alarming(report: fmt.Report) -> bool:
    return report["status"] not in ("clean", "incomplete")


def story_of(finding: fmt.Finding) -> Hashable:
    """What tells findings apart, leaving out the counts that grow as a loop runs."""
    places = finding["places"]
    sites = [place["site"] for place in places]
    sites += [place["library"]["site"] for place in places if "library" in place]
    return finding["kind"], *(site and (site["line"], site["code"]) for site in sites)


def stories_of(report: fmt.Report) -> tuple[Hashable, ...]:
    return tuple(story_of(one) for one in report["findings"] if not one.get("quiet"))


def summarised(results: list[Result]) -> list[fmt.Report]:
    """One report for each set of findings, the gravest first. That one stands for the job."""
    groups: dict[Hashable, list[Result]] = {}
    for result in sorted(results, key=_gravity):
        if result.report:
            groups.setdefault(stories_of(result.report), []).append(result)
    reports = [_of_group(group) for group in groups.values()]
    reports[1:] = filter(stories_of, reports[1:])
    _add_lost(reports[0], results)
    return reports


def _gravity(result: Result) -> tuple[bool, ...]:
    """A worker's own failure says more than its parent's, which only repeats it."""
    if (report := result.report) is None:
        return ()
    status, is_failed_worker = report["status"], bool(result.child and result.failed)
    milder = not is_alarming(report), status == "clean", status == "silent", not stories_of(report)
    return *milder, not is_failed_worker, not report["nodes"], result.child is not None


def _of_group(group: list[Result]) -> fmt.Report:
    report = group[0].report
    assert report
    notices = list(report["notices"])
    if any(result.child for result in group):
        ranked = sorted(
            group, key=lambda one: (bool(one.child), (one.child and one.child.rank) or 0)
        )
        who = listing(list(dict.fromkeys(map(_label, ranked))), most=8)
        key = "process.found_in" if stories_of(report) else "process.watched"
        notices.insert(0, sentence(key, who=who, shown=_label(group[0])))
    return report | {"notices": notices}


def _label(result: Result) -> str:
    return processes.label(result.child) if result.child else say("process.main")


def _add_lost(report: fmt.Report, results: list[Result]) -> None:
    lost = [result.child for result in results if result.child and not result.report]
    has_trained = any(result.report and result.report["backwards"] for result in results)
    if holes := processes.holes(lost, has_trained):
        report["notices"].append(sentence("process.lost", who=processes.listed(holes)))
        if report["status"] == "clean":
            report["status"], report["headline"] = "incomplete", processes.headline(holes)
