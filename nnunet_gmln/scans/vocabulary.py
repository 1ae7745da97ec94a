"""The words that people put into the names of scans, labels and their folders."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

MODALITY_SPELLINGS = {
    modality: re.compile(form, re.IGNORECASE)
    for modality, form in {
        "T1": r"t1(?:n|wi?|w?pre)?",
        "T1ce": r"t1(?:wi?)?(?:[-_ +]?(?:c|ce|gd)|gado?|km|post)|ce?t1w?",
        "T2": r"t2(?:wi?)?",
        "FLAIR": r"(?:t2w?[-_ ]?)?(?:flair|fla?)|t2f|t2[-_ ](?:[a-z]+[-_ ]){1,2}flair"
        r"|t2[-_ ](?:[a-z]+[-_ ]){0,2}dark[-_ ]?fluid",
    }.items()
}


class Kind(Enum):
    """A word's kind is the first of these patterns that it matches."""

    MODALITY = "|".join(form.pattern for form in MODALITY_SPELLINGS.values())
    LABEL = r"d?segs?|segm|segmentations?|labels?|gt|ground|(ground)?truth|annotations?|gtv|ot|glistrboost"
    MASK = r"masks?|rois?"
    TUMOUR = r"tumou?rs?|lesions?"
    BRAIN = r"brain"
    ANATOMY = r"skull|head|tissues?|parenchyma|ventricles?|wm|gm|csf|synthseg"
    CORRECTED = r"manual(ly)?|correct(ed|ions?)|expert|revised|refined|edited"
    AUTOMATIC = r"auto(mat(ed|ic))?|approx|initial"
    DERIVED = (
        r"pred|predict(ed|ions?)|prob(s|seg)?|subtract(ion|ed)|diff|maps?|star|\*|mip|synth(etic)?"
        r"|loc|locali[sz]er|scout|survey|perf(usion)?|dce|dsc|dwi|dti|adc|swi"
    )
    CONTRAST = r"c|ce|gd|gad|gado|gadolinium|km|contrast|enhanced|post(contrast|gd|gad)?"
    NEGATION = r"pre(contrast|gd|gad)?|no|non|none|w/?o|without|nativ|noncontrast|ohne|sans"
    STRIPPED = r"bet|hdbet|ss|(skull)?strip(ped)?|masked|noskull"
    UNSTRIPPED = r"unstripped|raw|orig(inal)?"
    PROCESSED = (
        r"bias|n[34]|norm(ali[sz]ed)?|(co)?reg(istered)?|resampled|\dmm|(pre)?proc(essed)?|defaced"
        r"|copy|\(\d\)|atlas|(sri|mni)\d*|(to|in|on)[-_ ].+"
    )
    # How a scan was taken, or what a folder holds: neither tells one case or version from another.
    NEUTRAL = (
        r"ax|axial|tra|sag|sagittal|cor|coronal|[23]d|[tf]?se|fs|tirm|spc|space|mpr|mprage|f?spgr|bravo|tfe|iso"
        r"|weighted|final|mri?|anat|structural|images?|imgs?|scans?|volumes?|data|files|nii|nifti|dicom|dcm"
    )


@dataclass(frozen=True)
class Word:
    text: str  # in lower case
    kind: Kind | None
    start: int
    end: int


_KINDS = [(kind, re.compile(kind.value)) for kind in Kind]
_WORD = re.compile(
    r"""
      (?<=[-_ ])(?i:(?:to|in|on)[-_ ](?:t1|t2|flair|sri|mni|atlas)[^\W_]*)  # names a target, not the file
    | (?i:(?:pre|post)[-_ ]?(?:op|treat|surg|rt)[^\W_]* | glistrboost | w/o | \* | \(\d\))
    | (?i:tumou?r|lesion|brain)(?=(?i:mask|seg))
    | [^\W_]*?[a-z]{3}(?=[A-Z][a-z]{2})  # as in ManuallyCorrected
    | [^\W_]+
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=4096)
def kind_of(word: str) -> Kind | None:
    return next((kind for kind, form in _KINDS if form.fullmatch(word)), None)


def words_of(name: str) -> list[Word]:
    return [Word(word[0].lower(), kind_of(word[0].lower()), *word.span()) for word in _WORD.finditer(name)]
