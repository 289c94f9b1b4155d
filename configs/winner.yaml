# One model of the winning solution (arXiv 2010.05351), with the metadata head.
#   tfmel train --records RECORDS --external ISIC_2019_RECORDS --config winner --out RUN
# Its authors report a private score of 0.9490 from 18 models, blended by ranks. Not reproduced here.
model: efficientnet-b3
target: diagnosis
metadata: true
# The winners also used `metadata_extras: [patient_images, file_size]`, which make a score depend on other rows.
dropout: 0.5
dropout_samples: 5
epochs: 15
batch_size: 64
freeze_epochs: 0
schedule: cosine
warmup_epochs: 1
lr: 3.0e-4
augment: winner
positive_share: none
validate_external: true
tta: 8
tta_views: dihedral
