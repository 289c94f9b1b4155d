# XGBoost on sex, age and site. Width and height are left out: they identify the camera and not the lesion.
#   tfmel tabular RECORDS --out RUN
model: xgboost
features: [sex, age, site]
trees: 192
depth: 1
eta: 0.2395
gamma: 2.411
positive_ratio: 0.41
