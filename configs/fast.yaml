# The quickest way to a good score. docs/speed.md has its time and AUC on SIIM-ISIC 2020 and HAM-128.
#   tfmel train --records RECORDS --out RUN --config fast
extends: published-b0
target: diagnosis
# One short cycle, with no frozen phase and no validation along the way.
schedule: one-cycle
freeze_epochs: 0
epochs: 4
epoch_length: 0.5
batch_size: scaled
lr: 1.5e-3
# The first stages hold most of the activations, and have the least to learn.
fixed_stages: 3
# Where melanomas are rare, repeating each one many times, and unrotated, lets the network memorise it.
augment: affine
positive_share: 0.3
max_oversampling: 6
tta: 4
tta_views: dihedral
