"""The fixed categories of diagnosis, sex and anatomical site."""

SITE = "anatom_site_general_challenge"  # the column's name, as in the contest
# The order of each tuple is its code in the records. Sex and site follow Chris Deotte's codes.
SEXES = ("male", "female")
SITES = ("head/neck", "upper extremity", "lower extremity", "torso", "palms/soles", "oral/genital")
DIAGNOSES = ("nevus", "melanoma", "BKL", "BCC", "AK", "SCC", "VASC", "DF", "unknown")
MELANOMA = DIAGNOSES.index("melanoma")
