# The published solution's EfficientNet-B0, on records packed with --size 256.
#   tfmel train --records RECORDS --config published-b0 --out RUN
# Its author reports a private score of 0.9272. Not reproduced here; docs/speed.md has HAM-128's.
extends: published
model: efficientnet-b0
batch_size: 32
