"""A two-task trainer steps on the span loss, then once per sentence on type losses that share the
first forward pass."""

# expect: error
# node: AddmmBackward0
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SpanTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.out = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, ids):
        context = self.mix(self.words(ids)).tanh()  # @saved
        return self.out(context), context


class Coach:
    def __init__(self, tagger, typer):
        self.tagger, self.typer = tagger, typer
        groups = [{"params": tagger.parameters()}, {"params": typer.parameters()}]
        self.opt = torch.optim.Adam(groups)

    def fit_batch(self, ids, spans, types):
        span_scores, context = self.tagger(ids)
        span_loss = F.cross_entropy(span_scores.flatten(0, 1), spans.flatten())
        self.opt.zero_grad()
        span_loss.backward(retain_graph=True)
        self.opt.step()  # @write

        type_scores = [self.typer(sentence) for sentence in context]
        for scores, wanted in zip(type_scores, types, strict=False):
            type_loss = F.cross_entropy(scores, wanted)
            self.opt.zero_grad()
            type_loss.backward(retain_graph=True)  # @backward
            self.opt.step()


coach = Coach(SpanTagger(), nn.Linear(4, 5))
coach.fit_batch(torch.randint(9, (3, 4)), torch.randint(3, (3, 4)), torch.randint(5, (3, 4)))
