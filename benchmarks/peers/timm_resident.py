"""The fastest peer on a GPU: timm with the data set resident in device memory and batched augmentation.

timm_resident.py IMAGE_DIRECTORY INDEX_CSV --out DIRECTORY [--model NAME] [--folds 0 1] [--score DIRECTORY]
INDEX_CSV has image_name, target and fold. Writes oof.csv, and scores.csv for --score. Time the whole command.
"""

import argparse
import copy
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import timm.optim
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score

parser = argparse.ArgumentParser()
parser.add_argument("image_directory", type=Path)
parser.add_argument("index_csv", type=Path)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--model", default="tf_efficientnet_b0.ns_jft_in1k")
parser.add_argument("--weights", help="a safetensors file, in place of the hub's")
parser.add_argument("--score", type=Path, help="a directory of unlabelled images to score with the mean of the folds")
parser.add_argument("--folds", type=int, nargs="+", default=range(5))
parser.add_argument("--size", type=int, default=256)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--epochs", type=float, default=3)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--layer-decay", type=float)
parser.add_argument("--drop-path", type=float, default=0.1)
parser.add_argument("--positive-share", type=float, default=0.1)
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
MEAN, STD = (torch.tensor(v, device=device).view(3, 1, 1) for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def load_images(paths):
    with ThreadPoolExecutor() as pool:
        arrays = list(pool.map(lambda path: np.asarray(Image.open(path).convert("RGB")), paths))
    return torch.from_numpy(np.stack(arrays)).to(device).permute(0, 3, 1, 2)


def draw_uniform(low, high, *shape):
    return torch.rand(shape, device=device) * (high - low) + low


def augment_batch(images):
    """Any rotation, a flip, a crop of 0.7 to 1 of the area, and colour jitter."""
    n = len(images)
    angle, zoom, aspect = (
        draw_uniform(0, 2 * math.pi, n),
        draw_uniform(0.7, 1, n).sqrt(),
        draw_uniform(-0.1, 0.1, n).exp(),
    )
    scale_x, scale_y = zoom * aspect * draw_uniform(-1, 1, n).sign(), zoom / aspect
    shift_x, shift_y = draw_uniform(-1, 1, 2, n) * (1 - zoom)
    rows = [
        scale_x * angle.cos(),
        -scale_y * angle.sin(),
        shift_x,
        scale_x * angle.sin(),
        scale_y * angle.cos(),
        shift_y,
    ]
    grid = F.affine_grid(torch.stack(rows, 1).view(n, 2, 3), (n, 3, args.size, args.size), False)
    x = F.grid_sample(images / 255, grid, "bilinear", "reflection", False)
    x = x * draw_uniform(0.85, 1.15, n, 1, 1, 1) * draw_uniform(0.96, 1.04, n, 3, 1, 1)
    x = torch.lerp(x.mean((1, 2, 3), keepdim=True), x, draw_uniform(0.85, 1.15, n, 1, 1, 1))
    return torch.lerp(x.mean(1, keepdim=True), x, draw_uniform(0.85, 1.15, n, 1, 1, 1)).clamp(0, 1)


def compute_logits(model, x):
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        return model(((x - MEAN) / STD).contiguous(memory_format=torch.channels_last)).float()[:, 0]


@torch.no_grad()
def predict_scores(model, images):
    model.eval()
    scores = []
    for batch in images.split(256):
        x = F.interpolate(batch / 255, args.size, mode="bilinear", antialias=True)
        scores.append(
            sum(compute_logits(model, view).sigmoid() for view in (x, x.flip(2), x.flip(3), x.flip(2, 3))) / 4
        )
    return torch.cat(scores).cpu().numpy()


def train_fold(model, step_model, images, targets, rows):
    model.train()
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", args.lr, 0.05, layer_decay=args.layer_decay, fused=True)
    positive, share = targets[rows] == 1, args.positive_share
    weights = torch.where(positive, share / positive.sum(), (1 - share) / (~positive).sum())
    step_count = max(1, int(args.epochs * len(rows) / args.batch_size))
    for step, batch in enumerate(
        rows[torch.multinomial(weights, step_count * args.batch_size, True)].view(step_count, -1)
    ):
        progress = (step + 1) / step_count
        factor = min(progress / 0.1, (1 + math.cos(math.pi * max(progress - 0.1, 0) / 0.9)) / 2)
        for group in optimizer.param_groups:
            group["lr"] = args.lr * group.get("lr_scale", 1) * factor
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(
            compute_logits(step_model, augment_batch(images[batch])), targets[batch]
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def main():
    start = time.time()
    torch.manual_seed(0)
    index = pd.read_csv(args.index_csv).dropna(subset="target").query("fold >= 0").reset_index(drop=True)
    images = load_images(args.image_directory / f"{name}.jpg" for name in index.image_name)
    targets = torch.tensor(index.target.to_numpy(), dtype=torch.float32, device=device)
    score_paths = sorted(args.score.glob("*.jpg")) if args.score else []
    score_images, fold_scores = load_images(score_paths) if score_paths else None, []
    options = {"img_size": args.size} if args.model.startswith("vit") else {}
    options |= {"pretrained_cfg_overlay": {"file": args.weights}} if args.weights else {}
    model = timm.create_model(args.model, pretrained=True, num_classes=1, drop_path_rate=args.drop_path, **options)
    model.to(device, memory_format=torch.channels_last)
    torch.nn.init.zeros_(model.get_classifier().weight)
    initial_state, step_model = copy.deepcopy(model.state_dict()), torch.compile(model) if args.compile else model
    print("loaded", flush=True)
    for fold in args.folds:
        model.load_state_dict(initial_state)
        is_validation = (index.fold == fold).to_numpy()
        train_fold(model, step_model, images, targets, torch.tensor(np.flatnonzero(~is_validation), device=device))
        next(model.parameters()).cpu()  # waits for the device, so that the next line is printed on time
        print(f"fold {fold} trained", flush=True)
        index.loc[is_validation, "pred"] = predict_scores(model, images[torch.tensor(is_validation, device=device)])
        if score_paths:
            fold_scores.append(predict_scores(model, score_images))
        auc = roc_auc_score(index.target[is_validation], index.pred[is_validation])
        print(f"fold {fold}: AUC {auc:.4f} at {time.time() - start:.0f} s", flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    oof = index.dropna(subset="pred")[["image_name", "target", "pred", "fold"]]
    oof.to_csv(args.out / "oof.csv", index=False, float_format="%.5g")
    if score_paths:
        pd.DataFrame({"image_name": [path.stem for path in score_paths], "target": np.mean(fold_scores, 0)}).to_csv(
            args.out / "scores.csv", index=False
        )
    print(f"pooled AUC {roc_auc_score(oof.target, oof.pred):.4f}")


main()
