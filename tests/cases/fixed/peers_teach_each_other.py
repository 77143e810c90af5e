"""The teacher's output is detached."""

# expect: clean
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Classroom:
    def __init__(self, size):
        self.peers = [
            nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)) for _ in range(size)
        ]
        self.opts = [torch.optim.SGD(peer.parameters(), lr=0.1) for peer in self.peers]

    def lesson(self, x, wanted):
        answers = [peer(x) for peer in self.peers]
        for i, opt in enumerate(self.opts):
            loss = F.cross_entropy(answers[i], wanted)
            for j in range(len(self.peers)):
                if j != i:
                    taught = answers[j].detach().softmax(1)
                    loss += F.kl_div(answers[i].log_softmax(1), taught, reduction="batchmean")
            opt.zero_grad()
            loss.backward()
            opt.step()


Classroom(2).lesson(torch.randn(6, 4), torch.randint(3, (6,)))
