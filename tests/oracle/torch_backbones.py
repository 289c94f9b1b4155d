"""torch_backbones.py OUT NAME...: timm's features and gradients. A NAME without a tag gets random weights."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

output_directory = Path(sys.argv[1])
torch.manual_seed(0)
SIZE = 75  # no multiple of any patch size or stride


def randomize_vectors(network):
    """timm starts layer scales, response norms and biases at about 0, which would hide their blocks."""
    for name, weight in network.named_parameters():
        if "gamma" in name or "grn" in name:
            torch.nn.init.uniform_(weight, 0.2, 0.6)
        elif weight.ndim == 1 or name.endswith("_token"):
            weight.data += 0.1 * torch.randn_like(weight)


for name in sys.argv[2:]:
    is_pretrained, is_vit = "." in name, name.startswith("vit")
    options = {"dynamic_img_size": True, "global_pool": "avg", "fc_norm": False} if is_vit else {}
    network = timm.create_model(name, pretrained=is_pretrained, num_classes=0, **options).eval()
    if not is_pretrained:
        randomize_vectors(network)
        save_file(network.state_dict(), output_directory / f"{name}.safetensors")
    smooth = torch.nn.functional.interpolate(torch.rand(2, 3, 9, 9), size=SIZE, mode="bicubic")
    pixels = (smooth * 255).clamp(0, 255).to(torch.uint8)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    side = SIZE - SIZE % network.patch_embed.patch_size[0] if is_vit else SIZE
    maps = network.forward_features(((pixels / 255 - mean) / std)[..., :side, :side])
    features = network.forward_head(maps)
    outputs = {
        "pixels": pixels.permute(0, 2, 3, 1),
        "maps": maps[:, network.num_prefix_tokens :] if is_vit else maps.permute(0, 2, 3, 1),
        "features": features,
        "upstream": torch.randn_like(features),
    }
    if not name.startswith("resnet") and (is_pretrained or name.endswith("atto")):
        features.backward(outputs["upstream"])
        outputs |= {f"gradient/{key}": weight.grad for key, weight in network.named_parameters()}
    np.savez(output_directory / f"{name}.npz", **{key: value.detach().numpy() for key, value in outputs.items()})
