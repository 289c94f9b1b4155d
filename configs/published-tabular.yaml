# The published solution's tabular model, with the original width and height.
#   tfmel tabular DEOTTE_TRAIN_CSV --test DEOTTE_TEST_CSV --config published-tabular --out RUN
# Its author reports a CV AUC of 0.8313. docs/blending.md has tfmel's.
extends: tabular
features: [sex, age, site, width, height]
