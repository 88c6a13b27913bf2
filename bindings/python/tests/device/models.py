"""usage: models.py DEVICE MODEL MODE

Trains one of three models for a few steps, in float32 and under autocast, and prints its losses and outputs as JSON. Only the
device's name differs between torch.cuda and Backplane. MODE is "eager", or a mode of torch.compile.
"""

import json
import sys

import torch
import torchvision
import transformers

device, name, mode = sys.argv[1:]
if device == "backplane":
    import backplane.torch


def build():
    """Returns a model, and a function from that model and a batch's number to its loss and its output."""
    if name == "resnet":
        images, labels = torch.randn(8, 16, 3, 64, 64).to(device), torch.randint(10, (8, 16)).to(device)

        def classify(model, step):
            return torch.nn.functional.cross_entropy(output := model(images[step]), labels[step]), output

        return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=10), classify
    tokens = torch.randint(512, (8, 4, 64)).to(device)

    def predict(model, step):
        output = model(tokens[step], labels=tokens[step], use_cache=False)
        return output.loss, output.logits

    if name == "gpt2":  # It has dropout.
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=512, n_embd=128, n_layer=1, n_head=2)), predict
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, num_hidden_layers=1, **sizes)), predict


def train(narrow):
    torch.manual_seed(0)
    model, forward = build()
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-4, fused=narrow)
    model, losses, outputs = model if mode == "eager" else torch.compile(model, mode=mode), [], []
    for step in range(8):
        with torch.autocast(device, torch.bfloat16, enabled=narrow):
            loss, output = forward(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        outputs += output.flatten()[:8].tolist()
        del loss, output
    return {"losses": losses, "outputs": outputs}


torch.backends.cudnn.allow_tf32 = False
result = {"float32": train(False), "bfloat16": train(True)}
if device == "backplane":
    result["fallbacks"] = [row.operator for row in backplane.torch.fallbacks()]
print(json.dumps(result))
