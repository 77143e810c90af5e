"""Random programs, with plain PyTorch and a run on copied saves as the oracles."""

import re
from collections import Counter

import pytest
import torch

import gradwatch
from oracle import generator
from oracle.copied_saves import CopiedSaves, execute
from oracle.node_errors import NodeErrors

LONG_LOOP = 40


def story(finding):
    sites = finding.saved.site, finding.writes[0].site, finding.backward.site
    return tuple(site and site.line for site in sites)


def silent_story(finding, truth):
    """Late in a loop, a write by NumPy may get a window of lines, which must hold the true one."""
    saved, written, needed = story(finding)
    if written is None and truth.result.steps > 1:
        first, last = (site.line for site in finding.writes[0].between)
        lines = (read.save.changed_on for read in truth.changed if read.save.line == saved)
        written = next((line for line in lines if first <= line <= last), None)
    return saved, written, needed


def check_silent_findings(findings, plain, truth):
    """A wrong gradient needs an alarm, and an alarm needs a read of changed values."""
    right = truth.result.gradients
    if not torch.allclose(plain.gradients, right, rtol=1e-5, atol=1e-7, equal_nan=True):
        assert findings, "a wrong gradient raised no alarm"
    changed = {(read.save.line, read.save.changed_on, read.line) for read in truth.changed}
    assert {silent_story(finding, truth) for finding in findings} <= changed


def check_sizes(report, source):
    """Each size is that of some node, and the largest of all is told unless it has no size."""
    silent = [found for found in report.findings if found.kind == "silent" or found.get("excuse")]
    said = [found.gradient_error for found in silent if "gradient_error" in found]
    true = NodeErrors(source).errors if said else []
    for error in said:
        assert any(error == pytest.approx(one, rel=1e-3, abs=1e-6) for one in true)
    if said and not any(
        "no size" in (text := " ".join(f.effect)) or "unknown" in text for f in silent
    ):
        assert max(said) == pytest.approx(max(true), rel=1e-3, abs=1e-6)


def check(source):
    """Compare a watched run with the oracles, and return its alarms."""
    watcher, plain, truth = gradwatch.watch(), execute(source), CopiedSaves(source)
    watched = execute(source, watcher)
    assert (watched.error, watched.state) == (plain.error, plain.state)

    alarms = watcher.report.alarms
    check_silent_findings([alarm for alarm in alarms if alarm.kind == "silent"], plain, truth)
    check_sizes(watcher.report, source)
    raised = [alarm for alarm in alarms if alarm.kind != "silent"]
    if expected := re.search(r"expected version (\d+)", plain.error or ""):
        save = truth.refused.save
        assert [alarm.kind for alarm in raised] == ["error"]
        assert raised[0].saved.version == save.version == int(expected[1])
        assert story(raised[0]) == (save.line, save.bumped_on, plain.error_line)
    elif "second time" in (plain.error or ""):
        assert [alarm.kind for alarm in raised] == ["related"]
        assert raised[0].node.id is not None
    else:
        assert raised == []
    return alarms


def shown_on_failure(check_program, source):
    try:
        return check_program(source)
    except AssertionError as error:
        error.add_note("\n".join(f"{n:3} {line}" for n, line in enumerate(source.split("\n"), 1)))
        raise


def diagnosis(alarms):
    """What must not depend on the loop's length. `check` has compared the writing line."""
    return [
        (
            alarm.kind,
            alarm.cause,
            alarm.node.name,
            story(alarm)[::2],
            [f.title for f in alarm.fixes],
        )
        for alarm in alarms
    ]


def test_gradwatch_agrees_with_pytorch():
    kinds = Counter()
    for seed in generator.seeds(160):
        source = "\n".join([generator.WARM_UP * (seed % 2), generator.straight(seed)])
        alarms = shown_on_failure(check, source)
        kinds[alarms[0].kind if alarms else "clean"] += 1
        kinds["measured"] += any("gradient_error" in alarm for alarm in alarms)
    assert min(kinds[kind] for kind in ("error", "silent", "related", "clean", "measured")) >= 5


def test_keep_going_gives_the_gradients_of_a_run_on_copies():
    copying = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone)
    rescued = Counter()

    def check_rescue(source):
        watcher = gradwatch.watch(keep_going=True)
        found, right = execute(source, watcher), execute(source, copying)
        assert (found.error or "")[:40] == (right.error or "")[:40]
        torch.testing.assert_close(found.gradients, right.gradients, equal_nan=True)
        rescued.update(alarm.kind for alarm in watcher.report.alarms if alarm.get("rescued"))

    for seed in generator.seeds(80):
        source = "\n".join([generator.WARM_UP * (seed % 2), generator.straight(seed)])
        shown_on_failure(check_rescue, source)
    assert min(rescued["error"], rescued["silent"]) >= 5


def test_a_diagnosis_is_the_same_at_the_first_step_and_late_in_a_loop():
    kinds = Counter()
    for seed in generator.seeds(len(generator.WRITES)):
        first = shown_on_failure(check, generator.loop(seed, 1))

        def check_late(source, first=first):
            assert diagnosis(check(source)) == diagnosis(first)

        shown_on_failure(check_late, generator.loop(seed, LONG_LOOP))
        kinds[first[0].kind if first else "clean"] += 1
    assert min(kinds[kind] for kind in ("error", "silent")) >= 5
