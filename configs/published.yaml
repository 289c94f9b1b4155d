# The published solution's best model: EfficientNet-B2 on 384 px records, the size that `pack` makes.
#   tfmel train --records RECORDS --external ISIC_2019_RECORDS --out RUN
# Its author reports a private score of 0.9309 in 8.17 hours. Not reproduced here.
model: efficientnet-b2
epochs: 20
batch_size: 16
freeze_epochs: 3
freeze_lr: 1.0e-3
lr: 1.0e-4
schedule: plateau
plateau_factor: 0.2
plateau_patience: 2
early_stop: 5
augment: uniform
positive_share: 0.5
tta: 10
