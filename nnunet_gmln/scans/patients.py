"""Which cases are visits of one patient, as far as their names tell."""

import re

from nnunet_gmln.scans.names import brats_case, case_key, has_digit

_S = r"[-_ .]"
_NUMBER = rf"{_S}?\d{{1,3}}"
_DAY, _MONTH, _YEAR = r"(?:[0-2]\d|3[01])", r"(?:0\d|1[0-2])", r"(?:19|20)\d\d"
_PLAIN_VISIT = (
    rf"(?:pre|post|intra){_S}?(?:op|operative|treatment|surgery|rt)|baseline|recurrence"
    rf"|follow{_S}?up(?:{_NUMBER})?|ses-[a-z\d]+"
    rf"|(?:time{_S}?point|time|visit|session|week|month|day){_NUMBER}(?:-\d)?"
)
# These may also number patients, so they only count behind a name that has a number of its own.
_LIKELY_VISIT = (
    rf"pre|post|bl|fu(?:{_NUMBER}[dwmy]?)?|tp{_NUMBER}|[tv]\d"
    rf"|(?<![a-z]{_S})(?:scan|exam|study|mri?){_S}?\d\d?"
    rf"|{_YEAR}{_S}?{_MONTH}{_S}?{_DAY}(?:(?:{_S}|t).*)?|{_DAY}{_S}{_DAY}{_S}{_YEAR}(?:{_S}.*)?"
)
_VISIT = re.compile(f"{_PLAIN_VISIT}|{_LIKELY_VISIT}", re.IGNORECASE)
_PATIENTS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        r"(.*\d{5})[-_ ]\d{3}",
        r"(.*pat(?:ient)?[-_ ]?\d+)[-_ ]\d+",
        r"((?:.*_)?sub[-_ ][^-_ ]+)[-_ ]ses[-_ ].*",
        rf"(.+?){_S}+(?:{_PLAIN_VISIT})(?:{_S}+(?:{_VISIT.pattern}))*",
        rf"(\D*\d.*?){_S}+(?:{_LIKELY_VISIT})",
        rf"(.*\d{{3}})(?<!\D{_YEAR})(?<!^{_YEAR})(?:[-_ ]\d\d?|[-_ ]?[a-f])",
        r"((?:.*\D)?\d\d?)[-_ ]\d1",  # a visit and its first scan
        r"((?:.*\D)?\d\d)[-_ ]\d",
    )
]


def patient_name(case: str) -> str:
    """The case's name without what marks a visit, such as `_time2`, `_preop` or a date."""
    # 2017 to 2019 republish the same patients under each year's prefix.
    if match := re.fullmatch(r"brats(?:20)?1[789]_(.+)_\d", case_key(case)):
        return re.sub(r"^tcia\d+", "tcia", match[1])
    return next((match[1] for form in _PATIENTS if (match := form.fullmatch(case))), case)


def patient_of(case: str) -> str:
    """A key shared by all scans of one patient."""
    return case_key(patient_name(case))


def tells_patient(case: str) -> bool:
    """Whether a name follows a scheme in which a second visit would be recognised."""
    return bool(brats_case(case)) or case.lower().startswith("sub-") or patient_name(case) != case


def is_visit(name: str, of: str | None = None) -> bool:
    """Whether a folder or a suffix names a visit, if need be of the patient called `of`."""
    if of is None or has_digit(of):
        return bool(_VISIT.fullmatch(name))
    return bool(re.fullmatch(_PLAIN_VISIT, name, re.IGNORECASE))
