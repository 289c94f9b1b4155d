# The published config for eight chips, each with the published batch of 16.
#   python run_tpu.py
# Adam's learning rates grow with the square root of the batch. Not run on a TPU, so there is no score to quote.
extends: published
batch_size: 128
freeze_lr: 2.8e-3
lr: 2.8e-4
