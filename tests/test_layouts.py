"""Semicolons, line breaks and annotations change no fix."""

import ast
import re
from dataclasses import replace
from itertools import pairwise

import pytest

from programs import case, case_names, parse, run
from trainings import apply

DECIDED_BY_LINES = {"numpy_observation_reused", "fusion_shares_normalised"}
"""A write by NumPy is known only by its line, and so are the further writes of one kind."""


def joined(program, stride):
    """With a semicolon for every `stride`-th line break between two simple statements."""
    cells = []
    for lines in map(list, program.cells):
        bodies = (getattr(node, "body", None) for node in ast.walk(ast.parse("\n".join(lines))))
        ends = [
            one.end_lineno
            for body in bodies
            if isinstance(body, list)
            for one, other in pairwise(body)
            if not (hasattr(one, "body") or hasattr(other, "body"))
            and other.lineno == one.end_lineno + 1
            and "#" not in lines[one.end_lineno - 1]
        ]
        for end in sorted(ends, reverse=True)[::stride]:
            lines[end - 1 : end + 1] = [f"{lines[end - 1]}; {lines[end].strip()}"]
        cells.append(lines)
    return replace(program, cells=cells)


def respelled(program):
    """With annotations, and with each backward's arguments on a line that ends in a comma."""
    cells = []
    for text in map("\n".join, program.cells):
        if not re.search("global |nonlocal ", text):
            text = re.sub(r"(?m)^( *[\w.]+) = ", r"\1: object = ", text)
        cells.append(re.sub(r"(?m)backward\(([^()]+)\)$", r"backward(\n  \1,\n)", text).split("\n"))
    return replace(program, cells=cells)


def meaning(cell):
    return ast.dump(ast.parse("\n".join(cell).replace(": object =", " =")))


def outcomes_of_edits(program):
    outcome = run(program)
    fixes = enumerate(outcome.alarms[0]["fixes"] if outcome.alarms else ())
    edited = (apply(program, outcome, index) for index, fix in fixes if fix["edits"])
    return [[*map(meaning, one.cells)] for one in edited]


@pytest.mark.parametrize("name", sorted({*case_names("*.py")} - DECIDED_BY_LINES))
def test_a_case_in_another_layout_gets_the_same_edits(name):
    program = case(name)
    expected = outcomes_of_edits(program)
    assert outcomes_of_edits(joined(program, 1)) == expected
    assert outcomes_of_edits(joined(program, 2)) == expected
    assert outcomes_of_edits(respelled(program)) == expected


def test_two_backward_calls_on_one_line_are_no_loop():
    program = parse("""
        w = torch.ones(2, requires_grad=True)
        h = w.exp()
        one, two = h.sum(), h.square().sum()
        one.backward(); two.backward()""")
    assert run(program).alarms[0]["fixes"][0]["title"] == "Add the losses, and call backward once"


def test_a_statement_that_leaves_its_line_takes_the_comment_along():
    program = parse("""
        é = w = torch.ones(2, requires_grad=True)
        é.square().sum().backward(); w -= w.grad  # learn; slowly""")
    assert apply(program, run(program)).cells[0][1:] == [
        "é.square().sum().backward()",
        "with torch.no_grad():",
        "    w -= w.grad  # learn; slowly",
    ]


def test_a_paragraph_that_moves_leaves_one_blank_line():
    program = parse("""
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        net(torch.ones(2)).backward()

        y = net(torch.ones(2))

        loss = y.square()

        opt.step()

        loss.backward()""")
    edited = "\n".join(apply(program, run(program)).cells[0])
    assert edited.endswith(
        ".backward()\n\nopt.step()\n\ny = net(torch.ones(2))\nloss = y.square()\nloss.backward()"
    )


def test_a_number_is_followed_along_a_line():
    outcome = run("""
        net = nn.Linear(2, 1)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        def measure():
            value = net(torch.ones(2)).item(); return torch.tensor(value, requires_grad=True)
        for _ in range(3):
            measure().backward(); opt.step()""")
    assert [finding["cause"] for finding in outcome.findings] == ["cut_by_number"]


def test_an_assignment_over_several_lines_goes_under_no_grad():
    program = parse("""
        w = torch.ones(2, requires_grad=True)
        opt = torch.optim.SGD([w], lr=0.1)
        for _ in range(3):
            w.square().sum().backward()
            opt.step()
            w = w.clamp(
                -0.5, 0.5
            )""")
    assert apply(program, run(program)).cells[0][-4:] == [
        "    with torch.no_grad():",
        "        w.copy_(w.clamp(",
        "            -0.5, 0.5",
        "        ))",
    ]


def test_a_call_over_several_lines_is_quoted_as_it_would_stand_on_one():
    outcome = run("""
        h = torch.ones(2, requires_grad=True).exp()
        h.clamp_(
            0,
            1,
        )
        h.sum().backward()""")
    assert outcome.alarms[0]["headline"].startswith("`h.clamp_(0, 1)` ")
