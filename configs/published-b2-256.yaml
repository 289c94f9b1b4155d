# The published solution's EfficientNet-B2 at 256 px.
#   tfmel train --records RECORDS --external ISIC_2019_RECORDS --config published-b2-256 --out RUN
# Its author reports a CV AUC of 0.9067 and a private score of 0.9277. Not reproduced here.
extends: published
size: 256
