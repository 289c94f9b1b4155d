"""timm_predict.py MODEL SIZE VIEWS CALLS IMAGE WEIGHTS...: a minimal timm script that scores one image.

With CALLS above 0, it then prints the median milliseconds of that many more calls, in each memory format.
"""

import statistics
import sys
import time

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision import transforms

name, size, view_count, call_count, image_path, *weight_paths = sys.argv[1:]
models = [
    timm.create_model(name, num_classes=2, **({"img_size": int(size)} if "vit" in name else {})) for _ in weight_paths
]
for model, path in zip(models, weight_paths, strict=True):
    model.eval().load_state_dict(load_file(path))
transform = transforms.Compose(
    [
        transforms.Resize(int(size), transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(int(size)),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


@torch.inference_mode()
def predict(memory_format=torch.contiguous_format):
    x = transform(Image.open(image_path).convert("RGB"))
    views = torch.stack([x.flip(axes) for axes in ((), (1, 2), (2,), (1,))[: int(view_count)]])
    views = views.contiguous(memory_format=memory_format)
    return torch.stack([model(views).softmax(1)[:, 1] for model in models]).mean().item()


print(predict())
for memory_format in (torch.contiguous_format, torch.channels_last) if int(call_count) else ():
    for model in models:
        model.to(memory_format=memory_format)
    seconds = []
    for _ in range(int(call_count) + 3):
        start_time = time.perf_counter()
        predict(memory_format)
        seconds.append(time.perf_counter() - start_time)
    print(1000 * statistics.median(seconds[3:]))
