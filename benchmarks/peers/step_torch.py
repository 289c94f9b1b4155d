"""Train-step and inference speed of a timm model, or of b0 to b7: step_torch.py MODEL SIZE BATCH MODE..."""

import os
import re
import sys
import time

import timm
import torch

name, size, batch = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dev = "cuda" if torch.cuda.is_available() else "cpu"
is_efficientnet = re.fullmatch(r"(tf_efficientnet_)?b\d", name)
steps = 20 if dev == "cuda" else 3 if is_efficientnet else 1
read_clock = getattr(time, os.environ.get("BENCHMARK_CLOCK", "perf_counter"))
sync = torch.cuda.synchronize if dev == "cuda" else lambda: None


def rate(fn):
    t0 = read_clock()
    for _ in range(3 if dev == "cuda" else 1):
        fn()
    sync()
    warm = read_clock() - t0
    runs = []
    for _ in range(3):
        t0 = read_clock()
        for _ in range(steps):
            fn()
        sync()
        runs.append(steps * batch / (read_clock() - t0))
    return f"{sorted(runs)[1]:.1f} img/s (warm-up {warm:.0f} s)"


def benchmark_mode(mode):
    tuned = mode != "fp32"
    torch.backends.cudnn.benchmark = True
    fmt = torch.channels_last if tuned else torch.contiguous_format
    architecture = f"tf_efficientnet_{name[-2:]}" if is_efficientnet else name
    options = {"img_size": size} if name.startswith("vit") else {}
    net = timm.create_model(architecture, num_classes=1, **options).to(dev, memory_format=fmt)
    opt = torch.optim.Adam(net.parameters(), 1e-3, fused=tuned)
    run = torch.compile(net) if mode == "compiled" else net
    x = torch.randn(batch, 3, size, size, device=dev).to(memory_format=fmt)
    y = torch.randint(0, 2, (batch, 1), device=dev).float()

    def amp():
        return torch.autocast(dev, torch.bfloat16, enabled=tuned and dev == "cuda")

    def train():
        opt.zero_grad()
        with amp():
            loss = torch.nn.functional.binary_cross_entropy_with_logits(run(x).float(), y)
        loss.backward()
        opt.step()

    def infer():
        with torch.no_grad(), amp():
            run(x)

    print(f"torch {mode} {name}@{size} train {rate(train)}", flush=True)
    net.eval()
    print(f"torch {mode} {name}@{size} infer {rate(infer)}", flush=True)


for mode in sys.argv[4:]:  # fp32 | tuned | compiled
    benchmark_mode(mode)
