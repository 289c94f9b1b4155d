# The published solution's EfficientNet-B5, with external melanomas.
#   tfmel train --records RECORDS --external MORE_RECORDS --config published-b5 --out RUN
# Its author reports a private score of 0.8855. Not reproduced here.
extends: published
model: efficientnet-b5
size: 256
external_images: malignant
