"""torch_optimizers.py CASES_JSON: prints the weights that PyTorch's optimisers reach on each case's gradients."""

import json
import sys
from functools import partial

import torch

OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": partial(torch.optim.SGD, momentum=0.9)}
results = []
for case in json.loads(sys.argv[1]):
    config, weights = case["config"], [torch.tensor(value, requires_grad=True) for value in case["weights"]]
    groups = [
        {
            "params": [weight],
            "lr": config["lr"] * config["layer_decay"] ** depth,
            "weight_decay": config["weight_decay"] if weight.ndim > 1 else 0,
        }
        for weight, depth in zip(weights, case["depths"], strict=True)
    ]
    optimizer = OPTIMIZERS[config["optimizer"]](groups)
    for batch_count, gradients in enumerate(case["gradients"], 1):
        torch.autograd.backward(weights, [torch.tensor(gradient) / config["accumulate"] for gradient in gradients])
        if batch_count % config["accumulate"] == 0:
            torch.nn.utils.clip_grad_norm_(weights, config["clip_norm"] or float("inf"))
            optimizer.step()
            optimizer.zero_grad()
    results.append([weight.tolist() for weight in weights])
print(json.dumps(results))
