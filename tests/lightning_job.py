"""Lightning modules with planted bugs. As a script, it fits once for each bug, on two ranks."""

import sys

import lightning
import torch
from torch import nn
from torch.nn.functional import softplus


class Gan(lightning.LightningModule):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.automatic_optimization = bug, False
        self.generator = nn.Sequential(nn.Linear(2, 4), nn.ReLU(inplace=True), nn.Linear(4, 3))
        self.critic = nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(inplace=True), nn.Linear(4, 1))

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]

    def training_step(self, real):
        generator_optimizer, critic_optimizer = self.optimizers()
        fake = self.generator(torch.randn(len(real), 2)).tanh()
        if self.bug == "silent":
            fake.data.mul_(0.5)
        judged = self.critic(fake)
        critic_loss = softplus(self.critic(fake.detach())) + softplus(-self.critic(real))
        critic_optimizer.zero_grad()
        self.manual_backward(critic_loss.mean())
        critic_optimizer.step()
        if self.bug != "error":
            judged = self.critic(fake)
        generator_optimizer.zero_grad()
        self.manual_backward(softplus(-judged).mean())
        generator_optimizer.step()


class Regression(lightning.LightningModule):
    """Automatic optimisation, in which the forward pass runs inside the optimizer's step."""

    def __init__(self, bug):
        super().__init__()
        self.bug, self.layer = bug, nn.Linear(3, 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def training_step(self, batch):
        scores = self.layer(batch).sigmoid()
        if self.bug == "silent" and self.global_rank == 1:
            scores.data.mul_(0.5)
        if self.bug == "error":
            scores *= 2
        return scores.mean()


def train(module, bug, ranks=1):
    torch.manual_seed(0)
    model = module(bug)
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, max_epochs=1, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(12, 3), batch_size=2))
    return [weight.tolist() for weight in model.parameters()]


if __name__ == "__main__":
    for bug in sys.argv[1:]:
        train(Regression, bug, ranks=2)
