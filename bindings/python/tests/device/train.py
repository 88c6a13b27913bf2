"""Trains two small networks on the device that its argument names, and prints their losses as JSON."""

import json
import sys

import torch
from torch import nn

device = sys.argv[1]
if device == "backplane":
    import backplane.torch


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 16), nn.Linear(16, 10)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        return self.head(self.layer(self.embedding(tokens), mask)).flatten(0, 1)


def train(model, optimizer, inputs, labels):
    model, losses = model.to(device), []
    optimizer = optimizer(model.parameters(), lr=0.02)
    for training in (True, True, True, True, False):  # The last step uses the running statistics.
        loss = nn.functional.cross_entropy(model.train(training)(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        losses.append(loss.item())
    return losses


torch.manual_seed(0)
convolutional = nn.Sequential(
    nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(36, 10)
)
text = torch.randint(10, (4, 7))
result = {
    "convolutional": train(convolutional, torch.optim.SGD, torch.randn(8, 1, 8, 8), torch.arange(8)),
    "transformer": train(Transformer(), torch.optim.SGD, text[:, :-1], text[:, 1:].flatten()),
    "fallbacks": [row.operator for row in backplane.torch.fallbacks()] if device == "backplane" else [],
}
print(json.dumps(result))
