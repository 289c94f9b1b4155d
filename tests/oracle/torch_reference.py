"""Runs under PyTorch and timm, and writes their outputs into the directory given as its argument."""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from safetensors.torch import save_file

output_directory = Path(sys.argv[1])
torch.manual_seed(0)
IMAGENET = tuple(torch.tensor(v).view(3, 1, 1) * 255 for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
PRETRAINED = {"efficientnet-b0": "tf_efficientnet_b0.ns_jft_in1k", "resnet18": "resnet18.a1_in1k"}
RANDOM = {f"efficientnet-b{n}": f"tf_efficientnet_b{n}" for n in range(1, 8)}
PRETRAINED |= {f"resnet18@{number}": PRETRAINED["resnet18"] for number in (2, 3)}
PRETRAINED |= {"efficientnetv2-s": "tf_efficientnetv2_s.in21k_ft_in1k"}
RANDOM |= {f"efficientnetv2-{letter}": f"tf_efficientnetv2_{letter}" for letter in "ml"}


def generate_images(count, size):
    smooth = torch.nn.functional.interpolate(torch.rand(count, 3, 9, 9), size=size, mode="bicubic")
    return (smooth * 255).clamp(0, 255).to(torch.uint8)


for model, name in (PRETRAINED | RANDOM).items():
    net = timm.create_model(name, pretrained=model in PRETRAINED)
    MEAN, STD = (127.5, 127.5) if "v2" in model else IMAGENET
    size = 96 if model in PRETRAINED else 75  # an odd side pads differently
    pixels = generate_images(8, size)
    if model in RANDOM:
        # Fit the statistics to the weights, so that activations neither vanish nor explode.
        for module in net.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                torch.nn.init.uniform_(module.weight, 0.2, 0.6)
                torch.nn.init.normal_(module.bias, 0, 0.3)
        with torch.no_grad():
            net((pixels - MEAN) / STD)
    save_file(net.state_dict(), output_directory / f"{model}.safetensors")
    with torch.no_grad():
        outputs = {"pixels": pixels.permute(0, 2, 3, 1), "logits": net.eval()((pixels - MEAN) / STD)}
    if model in PRETRAINED and "v2" not in model:
        logits = net.train()((pixels - MEAN) / STD)
        torch.nn.functional.cross_entropy(logits, torch.arange(8)).backward()
        outputs["training_logits"] = logits.detach()
        outputs |= {f"gradient/{key}": weight.grad for key, weight in net.named_parameters()}
        outputs |= {f"statistic/{key}": value for key, value in net.named_buffers() if "running" in key}
    np.savez(output_directory / f"{model}.npz", **{key: value.numpy() for key, value in outputs.items()})

# AlexNet goes where torchvision would have downloaded it. Its pooling both shrinks and enlarges, so two sizes.
net = torchvision.models.alexnet().eval()
for name, weight in net.named_parameters():
    torch.nn.init.kaiming_normal_(weight) if "weight" in name else torch.nn.init.normal_(weight, 0, 0.1)
(output_directory / "hub/checkpoints").mkdir(parents=True)
torch.save(
    net.state_dict(), output_directory / "hub/checkpoints" / Path(torchvision.models.AlexNet_Weights.DEFAULT.url).name
)
torch.save(net.state_dict(), output_directory / "alexnet@file.pth")
for name, size in (("alexnet@auto", 128), ("alexnet@file", 300)):
    pixels = generate_images(8, size)
    logits = net((pixels - IMAGENET[0]) / IMAGENET[1]).detach()
    np.savez(output_directory / f"{name}.npz", pixels=pixels.permute(0, 2, 3, 1).numpy(), logits=logits.numpy())

rng = np.random.default_rng(0)
plateaus = []
for _ in range(200):
    scores = np.clip(0.8 + np.cumsum(rng.choice([-0.01, 0, 0.00005, 0.01], 12)), 0, 1).tolist()
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)], 1e-1)
    plateau, rates = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.2, patience=2), []
    for score in scores:
        rates.append(optimizer.param_groups[0]["lr"])
        plateau.step(score)
    plateaus.append({"scores": scores, "rates": rates})
(output_directory / "plateaus.json").write_text(json.dumps(plateaus))
