"""Training loops written with classes and helpers, as real repositories have them."""

CLASSIFIER = """
    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(True))

        def forward(self, x):
            out = self.body(x) * 0.5
            out += x
            return out

    def average(slow, fast):
        for old, new in zip(slow.parameters(), fast.parameters()):
            old.data.lerp_(new.data, 0.1)

    def make():
        return nn.Sequential(nn.Flatten(), Block(4), nn.Dropout(0.2), nn.Linear(4, 3))

    net, teacher = make(), make()
    opt = torch.optim.AdamW(net.parameters())
    X, labels = torch.randn(24, 2, 2), torch.randint(3, (24,))
    for i in range(4):
        batch = slice(6 * i, 6 * i + 6)
        loss = F.cross_entropy(net(X[batch]), labels[batch])
        loss.backward()
        if i % 2:
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            opt.step()
            opt.zero_grad()
            average(teacher, net)
    net.load_state_dict(teacher.state_dict())
"""
GAN = """
    maker = nn.Sequential(nn.Linear(2, 3), nn.Tanh())
    judge = nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(0.2, True), nn.Linear(4, 1))
    maker_opt = torch.optim.SGD(maker.parameters(), lr=0.1, momentum=0.9)
    judge_opt = torch.optim.RMSprop(judge.parameters())

    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for step in range(3):
        fake = maker(torch.randn(4, 2))
        score = judge(fake) if step == 2 else None
        update(judge_opt, judge(fake.detach()).mean() - judge(torch.rand(4, 3)).mean())
        for weight in judge.parameters():
            weight.data.clamp_(-0.3, 0.3)
        update(maker_opt, -(judge(fake) if score is None else score).mean())
"""
RECURRENT = """
    cell = nn.RNNCell(2, 3)
    opt = torch.optim.SGD(cell.parameters(), lr=0.1)
    readings = np.zeros((3, 2, 2), "f")
    for epoch in range(3):
        readings += 1
        sequence = torch.from_numpy(readings)
        states, hidden = torch.zeros(3, 2, 3), None
        for at in range(3):
            hidden = cell(sequence[at], hidden)
            states[at] = hidden
        opt.zero_grad(set_to_none=False)
        states.square().mean().backward()
        opt.step()
"""
LOOPS = {"classifier": CLASSIFIER, "gan": GAN, "recurrent": RECURRENT}
