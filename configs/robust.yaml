# For images from another clinic. docs/backbones.md has what is measured.
#   tfmel train --records RECORDS --out RUN --config robust
extends: fast
# ImageNet-22k features transfer between clinics. The family's low rate and layer decay preserve them.
model: convnext-tiny
# Magnification, white balance and exposure differ between clinics.
augment: strong
# A short run stays close to the pretrained weights, and small batches give it enough steps.
epochs: 2
batch_size: 16
tta: 2
