"""Train one fold of HAM-128 in PyTorch and timm: the baseline for AUC and for time to that AUC.

'published' is the recipe that tfmel ports. 'modern' is what a practised timm user would run instead.
Prints one JSON line and writes the fold's predictions to --out.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pillow_augment as aug
import timm
import torch
from PIL import Image, ImageEnhance
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, WeightedRandomSampler

p = argparse.ArgumentParser(description=__doc__)
p.add_argument("data", type=Path)
p.add_argument("--recipe", choices=["published", "modern"], default="published")
p.add_argument("--fold", type=int, default=0)
p.add_argument("--epochs", type=int, default=20)
p.add_argument("--size", type=int, default=128)
p.add_argument("--lr", type=float, default=1e-3)
p.add_argument("--uniform-augment", action="store_true", help="use it in the modern recipe too")
p.add_argument("--binary", action="store_true", help="modern recipe without the diagnosis target")
p.add_argument("--weights", help="a local safetensors file, in place of the hub's")
p.add_argument("--test", type=Path, help="a second labelled folder to score")
p.add_argument("--workers", type=int, default=2)
p.add_argument("--out", type=Path)
args = p.parse_args()
published = args.recipe == "published"
device = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES = ["nv", "mel", "bkl", "bcc", "akiec", "vasc", "df"]
binary = published or args.binary
mean, std = (torch.tensor(v, device=device).view(3, 1, 1) * 255 for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def mild(image, size):
    for enhance in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhance(image).enhance(aug.random.uniform(0.8, 1.2))
    image = aug.crop_and_flip(image, size)
    return image.transpose(Image.TRANSPOSE) if aug.random.random() < 0.5 else image


def plain(image, size):
    return image.resize((size, size), Image.BILINEAR)


class Images(torch.utils.data.Dataset):
    def __init__(self, folder, rows, transform):
        self.paths = [folder / "images" / f"{name}.jpg" for name in rows.image_id]
        self.labels = [int(dx == "mel") if binary else CLASSES.index(dx) for dx in rows.dx]
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        return np.array(self.transform(Image.open(self.paths[i]), args.size)), self.labels[i]


def normalise(x):
    x = (x.to(device).permute(0, 3, 1, 2) - mean) / std
    return x.contiguous() if published else x


@torch.no_grad()
def predict(folder, rows, transform=plain, dihedral=False):
    net.eval()
    scores = []
    for x, _ in DataLoader(Images(folder, rows, transform), 128, num_workers=args.workers):
        x = normalise(x)
        views = [v.rot90(k, (2, 3)) for v in (x, x.flip(3)) for k in range(4)] if dihedral else [x]
        scores.append(sum(net(v).softmax(1)[:, 1] for v in views).cpu() / len(views))
    return torch.cat(scores).numpy()


def predict_tta(folder, rows):
    if published:
        return np.mean([predict(folder, rows, aug.train_transform) for _ in range(10)], 0)
    return predict(folder, rows, dihedral=True)


def run_epoch(schedule=None):
    net.train()
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(normalise(x)), y.to(device)).backward()
        optimizer.step()
        if schedule:
            schedule.step()


start = time.time()
table = pd.read_csv(args.data / "HAM10000_metadata.csv")
train, valid = table[table.fold != args.fold], table[table.fold == args.fold]
net = timm.create_model(
    "tf_efficientnet_b0.ns_jft_in1k",
    pretrained=True,
    num_classes=2 if binary else 7,
    pretrained_cfg_overlay={"file": args.weights} if args.weights else None,
).to(device)
images = Images(args.data, train, aug.train_transform if published or args.uniform_augment else mild)
loading = {"num_workers": args.workers, "persistent_workers": args.workers > 0, "drop_last": True}
history = []
if published:
    weights = 1 / np.bincount(images.labels)[images.labels]
    loader = DataLoader(images, 32, sampler=WeightedRandomSampler(weights, len(images)), **loading)
    net.get_classifier().reset_parameters()  # as the original does; timm's own start is far wider
    net.requires_grad_(False).get_classifier().requires_grad_(True)
    optimizer = torch.optim.Adam(net.parameters(), args.lr)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.2, patience=2)
    best = None
    for epoch in range(args.epochs):
        if epoch == 3:
            net.load_state_dict(best)
            net.requires_grad_(True)
            optimizer.param_groups[0]["lr"] = args.lr / 10
        run_epoch()
        history.append(roc_auc_score(valid.dx == "mel", predict(args.data, valid)))
        if history[-1] == max(history):
            best = copy.deepcopy(net.state_dict())
        if epoch >= 3:
            plateau.step(history[-1])
            if epoch - max(2, np.argmax(history)) >= 5:
                break
    net.load_state_dict(best)
else:
    loader = DataLoader(images, 64, shuffle=True, **loading)
    net.to(memory_format=torch.channels_last)
    torch.nn.init.zeros_(net.get_classifier().weight)
    optimizer = torch.optim.AdamW(net.parameters(), args.lr, fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.epochs * len(loader), pct_start=0.15)
    for _ in range(args.epochs):
        run_epoch(cycle)

result = {
    "recipe": args.recipe,
    "fold": args.fold,
    "epochs": len(history) or args.epochs,
    "train_s": round(time.time() - start),
    "history": [round(a, 4) for a in history],
    "auc": round(roc_auc_score(valid.dx == "mel", predict(args.data, valid)), 4),
}
parts = {"valid": (args.data, valid)}
if args.test:
    parts["test"] = (args.test, pd.read_csv(args.test / "HAM10000_metadata.csv"))
frames = []
for part, (folder, rows) in parts.items():
    scores = predict_tta(folder, rows)
    result[f"{part}_auc_tta"] = round(roc_auc_score(rows.dx == "mel", scores), 4)
    result[f"{part}_done_s"] = round(time.time() - start)
    frames.append(
        pd.DataFrame({"image_name": rows.image_id, "target": (rows.dx == "mel") * 1, "pred": scores, "part": part})
    )
if args.out:
    pd.concat(frames).to_csv(args.out, index=False)
print(json.dumps(result))
