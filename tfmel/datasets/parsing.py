"""Parsers of single cells. An unreadable cell gives the empty string, or NaN for a number."""

import math
import re
from unicodedata import combining, normalize

# Ids that ISIC assigns mean the same in every data set.
ISIC_ID_PATTERN = re.compile(r"(isic|ip|il|ham|bcn|msk\d)_\d{7}", re.IGNORECASE)
PATIENT_PATH_PATTERN = re.compile(r"(?<![a-z])(?:patient|subject|participant|pat)[ _-]?\d+", re.IGNORECASE)
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "unk", "?", "-", "-1", "-1.0", "-1,0"}
# In a column of unknown meaning, `none` may be a category and -1 a number.
BLANK_VALUES = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "unknown", "?", "-"}
BOOLEAN_WORDS = dict.fromkeys(("true", "yes", "y", "positive", "pos"), 1.0)
BOOLEAN_WORDS |= dict.fromkeys(("false", "no", "n", "negative", "neg"), 0.0)
MAX_AGE = 130
AGE_PATTERN = re.compile(
    r"(?:[<>≤≥~]=?|over|under|about|ca\.?)? ?(?P<low>\d[\d.,]*(?:e[+-]?\d+)?)"
    r"(?: ?(?:-|\u2013|to) ?(?P<high>\d+))? ?\+? ?"
    r"(?:(?P<months>m|mo|months?)|y|yo|y/o|yrs?\.?|years?)?(?: old| (?:or|and) (?:older|over|above))?"
)
# The first site with a matching word wins, so "back of hand" is an upper extremity. The regions follow ISIC's.
WORDS_BY_SITE = {
    "palms/soles": "palm palmar sole plantar palmoplantar acral heel thenar hypothenar",
    "oral/genital": "oral mouth tongue palate gingiva buccal genital genitalia anogenital perigenital vulva "
    "vulval vulvar vagina vaginal labia labium clitoris penis penile scrotum anus anal perianal perineum",
    "head/neck": "head neck face facial scalp ear nose nasal nostril cheek chin forehead temple temporal "
    "eyelid eyebrow lip jaw nape pinna helix preauricular postauricular retroauricular periorbital perioral "
    "nasolabial occipital parietal periocular brow canthus ala",
    "upper extremity": "arm forearm hand shoulder elbow wrist finger fingernail thumb knuckle antecubital deltoid",
    "lower extremity": "leg foot feet thigh knee calf calves shin ankle toe toenail hip buttock gluteal popliteal "
    "pretibial malleolus",
    "torso": "torso trunk back chest abdomen abdominal belly breast nipple areola flank axilla armpit groin inguinal "
    "sacral sacrum lumbar lumbosacral scapula scapular thorax thoracic sternum presternal clavicle umbilicus navel "
    "pectoral paraspinal pubic suprapubic",
}
SITE_WORDS = {word for words in WORDS_BY_SITE.values() for word in words.split()}
SITE_PATTERNS = {site: rf"\b({'|'.join(words.split())})s?\b" for site, words in WORDS_BY_SITE.items()}
SITE_PATTERNS["upper extremity"] += r"|upper ?(extremit|limb)"
SITE_PATTERNS["lower extremity"] += r"|lower ?(extremit|limb)"
SEX_PATTERNS = {
    "male": r"^(m|male|man|masculine?|masculino|mannlich|homme)$",
    "female": r"^(f|w|female|woman|feminine?|fem[ei]nino|weiblich|femme)$",
}


def split_words(text: str) -> list[str]:
    """Return the words of `text` in lower case, without accents or punctuation."""
    letters = "".join(character for character in normalize("NFKD", text) if not combining(character))
    return re.findall(r"[^\W_]+", letters.lower())


def is_missing(text: str) -> bool:
    """Return whether `text` is a placeholder for a missing value."""
    return text.lower() in MISSING_VALUES


def is_blank(text: str) -> bool:
    """Return whether `text` is a placeholder for a missing value in any column."""
    return text.lower() in BLANK_VALUES


def normalize_category(text: str) -> str:
    """Return the category `text` without what tells spellings apart: case, spacing, a final stop, a number's `.0`."""
    words = normalize("NFKC", text).casefold().replace("_", " ").split()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(words).removesuffix("."))


def _find_first_match(text: str, patterns: dict[str, str]) -> str:
    words = " ".join(split_words(text))
    return next((name for name, pattern in patterns.items() if re.search(pattern, words)), "")


def parse_site(text: str) -> str:
    """Return the one of `SITES` that contains the body part in `text`."""
    return _find_first_match(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text), SITE_PATTERNS)


def parse_sex(text: str) -> str:
    """Return the one of `SEXES` that `text` names."""
    return _find_first_match(text, SEX_PATTERNS)


def parse_number(text: str) -> float:
    """Return the non-negative number in `text`, which may have a decimal point or comma."""
    text = normalize("NFKC", text).lower().replace(",", ".")
    return float(text) if re.fullmatch(r"\+?\d+(\.\d*)?(e[+-]?\d\d?)?", text) else math.nan


def parse_signed_number(text: str) -> float:
    """Return `parse_number(text)`, accepting a minus sign, and a fraction with no leading zero."""
    digits = text.removeprefix("-").removeprefix("\u2212")
    number = parse_number("0" + digits if digits.startswith(".") and len(digits) > 1 else digits)
    return number if digits == text else -number


def parse_age(text: str) -> float:
    """Return the age in `text` in years: the bound of `85+`, the midpoint of `40-49`."""
    if not (match := AGE_PATTERN.fullmatch(" ".join(normalize("NFKC", text).lower().split()).removeprefix("+"))):
        return math.nan
    low, high = parse_number(match["low"]), parse_number(match["high"] or match["low"])
    years = (low + high) / 2 / (12 if match["months"] else 1)
    return years if low <= high and years < MAX_AGE else math.nan


def parse_identifier(text: str) -> str:
    """Return the patient or lesion id in `text`. A column with gaps is often saved as decimals, so 12.0 is 12."""
    return "" if is_missing(text) else re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def parse_boolean(text: str) -> float:
    """Return 1 or 0 if `text` is that number or a word such as `yes` or `false`."""
    number = parse_number(text)
    return number if number in (0, 1) else BOOLEAN_WORDS.get(normalize("NFKC", text).lower().strip(" ."), math.nan)
