# More AUC than `fast`, for more time. docs/speed.md has its time and AUC on HAM-128.
#   tfmel train --records RECORDS --out RUN --config best
extends: fast
# Enlarging small images to the size that the weights were trained at helps.
least_size: 224
# One network gains nothing from more epochs than these, and a second network does.
epochs: 5
members: 2
# The settings that it was measured with.
batch_size: 32
augment: crop
max_oversampling: none
