# A very small network trained from scratch, for generated images and for checking a set-up.
#   tfmel demo
extends: published
model: tiny
weights: none
epochs: 4
batch_size: 32
freeze_epochs: 0
lr: 5.0e-3
tta: 4
