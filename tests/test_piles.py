"""Terms pile up in an object that nothing resets. Each kind of holder is emptied in its own way."""

import pytest

from programs import parse, run
from test_step_fixes import ONE, SETUP, variant_of
from trainings import apply, train

ADD, APPEND = "self.terms[key] += term", "self.terms[key].append(term)"
MEANS = "sum(torch.stack(terms).mean() for terms in {})"


def metered(first, adding, total, after=""):
    return parse(f"""{SETUP}{ONE}
from collections import Counter, defaultdict, deque
class Meter:
    def __init__(self):
        self.terms = {first}
        self.counts = Counter()
    def add(self, terms):
        for key, term in enumerate(terms):
            {adding}
    def total(self):
        return {total}
meter = Meter()
for _ in range(3):
    for row in x:
        meter.add(net(row).square())
    opt.zero_grad()
    meter.total().backward()
    opt.step()
    {after}""")


@pytest.mark.parametrize(
    "meter",
    [
        ("defaultdict(float)", ADD, "sum(self.terms.values())"),
        ("{0: 0, 1: 0, 2: 0}", ADD, "sum(self.terms.values())"),
        ("{}", "self.terms[key] = self.terms.get(key, 0) + term", "sum(self.terms.values())"),
        ("[0, 0]", ADD, "sum(self.terms)"),
        (
            "defaultdict(float)",
            f"{ADD}; self.counts[key] += 1",
            "sum(self.terms[key] / self.counts[key] for key in self.terms)",
        ),
        ("defaultdict(list)", APPEND, MEANS.format("self.terms.values()")),
        ("{0: [], 1: []}", APPEND, MEANS.format("self.terms.values()")),
        ("[[], []]", APPEND, MEANS.format("self.terms")),
        ("[]", "self.terms.append([term])", "sum(term for term, in self.terms) / len(self.terms)"),
        (
            "[]",
            "[store.append(term) for store in (self.terms,)]",
            "sum(self.terms) / len(self.terms)",
        ),
        ("deque()", "self.terms.append(term)", "sum(self.terms) / len(self.terms)"),
        ("()", "self.terms += (term,)", "sum(self.terms) / len(self.terms)"),
        ("()", "self.terms = self.terms + (term,)", "sum(self.terms) / len(self.terms)"),
        ("{}", "self.terms[len(self.terms)] = term", "sum(self.terms.values()) / len(self.terms)"),
    ],
)
def test_the_first_fix_trains_as_a_new_meter_would(meter):
    program, expert = metered(*meter), metered(*meter, "meter = Meter()")
    assert train(apply(program, run(program))).is_like(train(expert))


def test_a_window_of_the_last_terms_is_not_emptied():
    program = metered("deque(maxlen=12)", "self.terms.append(term)", "sum(self.terms)")
    assert run(program).alarms[0]["fixes"][0]["title"].startswith("Detach `meter.terms`")


def test_a_setting_among_the_sums_is_not_set_to_zero():
    total = "self.terms['scale'] * (self.terms[0] + self.terms[1])"
    program = metered("{0: 0, 1: 0, 'scale': 3}", ADD, total)
    (fix,) = run(program).alarms[0]["fixes"]
    assert fix["title"].startswith("Empty `meter.terms")
    assert not fix["edits"]


def test_a_list_that_a_class_keeps_for_all_layers_is_emptied():
    source = """
class Registry:
    terms = []
    @classmethod
    def add(cls, term):
        cls.terms.append(term)
class Gate(nn.Linear):
    def forward(self, batch):
        Registry.add(self.weight.square().mean())
        return super().forward(batch)
net = nn.Sequential(Gate(2, 2), Gate(2, 2))
opt = sgd(net)
for _ in range(3):
    (net(x).sum() + sum(Registry.terms) / len(Registry.terms)).backward()
    opt.step()
+    Registry.terms.clear()"""
    program = variant_of(source, "-")
    assert train(apply(program, run(program))).is_like(train(variant_of(source, "+")))
