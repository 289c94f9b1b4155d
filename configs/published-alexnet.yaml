# The published solution's AlexNet, with its settings for small models.
#   tfmel train --records RECORDS --config published-alexnet --out RUN
# Its author reports a CV AUC of 0.7699 and a private score of 0.8736. Not reproduced here.
extends: published
model: alexnet
size: 128
batch_size: 32
epochs: 10
early_stop: 3
tta: 3
