"""Several agents act side by side and learn in turn. One edit must repair them all."""

import pytest

from programs import run
from test_step_fixes import variant_of
from trainings import apply, train

AGENT = """
class Agent:
    def __init__(self):
        self.cell = nn.GRUCell(2, 2)
        self.opt, self.state, self.scores, self.rewards = sgd(self.cell), None, [], []
    def look(self, seen):
        self.state = self.cell(seen, self.state)
        return self.state
    def act(self, seen):
        self.scores.append(self.cell(seen).log_softmax(0)[0])
        self.rewards.append(seen[0])
    def learn(self, loss):
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()
    def reinforce(self):
        self.learn((torch.stack(self.scores) * torch.stack(self.rewards)).mean())
agents = [Agent(), Agent(), Agent()]
named = dict(left=Agent(), right=Agent())
"""
# Lines marked + are only in the expert's repair.
REPAIRS = {
    "a rollout on each": """
for _ in range(3):
    for row in x:
        for actor in agents:
            actor.act(row)
    for agent in agents:
        agent.reinforce()
+        agent.scores, agent.rewards = [], []""",
    "a state on each": """
for _ in range(3):
    states = {name: one.look(x) for name, one in named.items()}
    for name, agent in named.items():
        agent.learn(states[name].square().sum())
+        agent.state = agent.state.detach()""",
    "a state on each, and one loss": """
opt = sgd(*(agent.cell for agent in agents))
for _ in range(3):
    sum(agent.look(x) for agent in agents).square().sum().backward()
    opt.step()
+    for agent in agents:
+        agent.state = agent.state.detach()""",
    "a state on each, which it looks and learns with in one go": """
for _ in range(3):
    for agent in agents:
        agent.learn(agent.look(x).square().sum())
+        agent.state = agent.state.detach()""",
    "a team that holds them": """
class Team:
    def __init__(self):
        self.agents = agents
    def play(self):
        for row in x:
            for at, agent in enumerate(self.agents):
                agent.act(row + at)
    def learn(self):
        for agent in self.agents:
            agent.reinforce()
+            agent.scores, agent.rewards = [], []
team = Team()
for _ in range(3):
    team.play()
    team.learn()""",
    "a list for each": """
scores, rewards = [[], [], []], [[], [], []]
for _ in range(3):
    for row in x:
        for at, agent in enumerate(agents):
            scores[at].append(agent.cell(row)[0])
            rewards[at].append(row[0])
    for at, agent in enumerate(agents):
        agent.learn((torch.stack(scores[at]) * torch.stack(rewards[at])).mean())
+        scores[at], rewards[at] = [], []""",
    "a sum for each": """
sums = [0, 0, 0]
for _ in range(3):
    for row in x:
        for at, agent in enumerate(agents):
            sums[at] += agent.cell(row).square().sum()
    for at, agent in enumerate(agents):
        agent.learn(sums[at])
+        sums[at] = 0""",
}


@pytest.mark.parametrize("name", REPAIRS)
def test_the_first_fix_trains_as_the_expert_would(name):
    program, expert = (variant_of(AGENT + REPAIRS[name], keep) for keep in "-+")
    assert train(apply(program, run(program))).is_like(train(expert))


def test_the_states_of_many_layers_are_detached_in_one_loop():
    program = variant_of(
        """
class Layer(nn.GRUCell):
    state = None
    def forward(self, batch):
        self.state = super().forward(batch, self.state)
        return self.state
net = nn.Sequential(*(Layer(2, 2) for _ in range(12)))
opt = sgd(net)
for _ in range(2):
    net(x).sum().backward()
    opt.step()""",
        "-",
    )
    outcome = run(program)
    assert outcome.alarms[0]["fixes"][0]["title"].startswith("Detach `net[…].state`")
    assert apply(program, outcome).cells[0][-2:] == [
        "    for member in net:",
        "        member.state = member.state.detach()",
    ]
