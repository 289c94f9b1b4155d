# The published solution's ResNet18, with its settings for small models.
#   tfmel train --records RECORDS --config published-resnet18 --out RUN
# Its author reports a CV AUC of 0.8056 and a private score of 0.8801. Not reproduced here.
extends: published-alexnet
model: resnet18
size: 64
