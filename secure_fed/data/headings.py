"""Guess what a column holds from its name."""

import re
import unicodedata

ROW_NAME = "(row name)"  # the column that R writes with no name above it

_PERSON = "patient|patienten|pat|pt|subject|subj|participant|person|individual|client|member|child"
_RECORD = (
    "record|rec|case|fall|chart|file|study|hospital|hosp|nhs|chi|medicare|insurance|policy|passport"
    "|social ?security|national|account|accession|encounter|admission|episode|sample|specimen"
)
_NUMBER = "id|no|nr|num|number|nummer|code|key|ref|identifier"
_PATIENT = re.compile(
    rf"(.* )?({_PERSON}|nhs|chi|medical ?record) ?({_NUMBER})|{_PERSON}|(.* )?(mrn|u?subjid|pid)"
)
_RECORD_NUMBER = re.compile(
    rf"(.* )?(({_RECORD}) ?({_NUMBER})|uu?id|guid|ssn|seqn)|id|record|case|accession"
)
_CARER = (
    "doctor|dr|physician|surgeon|consultant|clinician|gp|nurse|midwife|radiologist|attending"
    "|pathologist|cardiologist|oncologist|an(a)?esthe(tist|siologist)|therapist|technician"
    "|sonographer|interviewer|examiner|investigator|arzt|medecin"
)
_PERSONAL = re.compile(
    r"names?|nom|nome|nombre|naam|who|provider|operator|author|guardian"
    rf"|(.* )?(first|last|given|family|full|middle|maiden|user|mother|father|{_PERSON}) ?(s )?name"
    r"|(.* )?(surname|forename|[fl]name|initials|vorname|nachname|prenom|apellidos?|cognome)( .*)?"
    r"|(.* )?((tele|cell)?phone|telefon[oe]?|tel|mobile|fax|e ?mail|address|adresse|street"
    r"|post ?(al ?)?code|zip ?(code)?|plz)( ?(no|nr|number|address|home|work|\d))?"
    rf"|(.* )?({_CARER})( ?(name|id|code))?|(.* )?(entered|signed|seen|recorded|created) by"
    r"|(.* )?(next of kin|emergency contact)|contact (name|no|number)"
)
_AMOUNT = re.compile(r"\b(age|year|costs?|charges?|price|income|amount|count|load|copies|total)\b")
_PLACE = re.compile(r"\b(region|continent|country|nation|geo\w*|territory|market|area)\b")
_CODE = re.compile(r"\b(codes?|icd\w*|dx\d*|diag\w*|drg|cpt|ops|procedure)\b")
_NEVER_ZERO = re.compile(
    r"\b((ldl|hdl|t|tot|total|serum)?chol\w*|ldl|hdl|triglycerides?|gluc\w*|glu|hba1c|bmi|weight|wt"
    r"|height|ht|waist|[sd]?bp[sd]?|(t?rest|sys|dia)bps?|systolic|diastolic|blood ?pressure|pulse"
    r"|heart ?rate|(max|resting)? ?hr|thalach|temp\w*|sodium|potassium|calcium|albumin|creat\w*"
    r"|ha?emoglobin|hg?b|ha?ematocrit|platelets?|ph|s[ap]o2|skin ?thickness)\b"
)
_MAY_BE_ZERO = re.compile(
    r"\b(dos\w+|loss|lost|gain|change|diff\w*|delta|drop|intake|infus\w+|given|supplement\w*"
    r"|urin\w+|drug|med\w*|therapy|days|hours|per|score|minutes"
    r"|transfus\w+|tumou?r|lesion|specimen|lifted)\b"
)


def _words(name: str) -> str:
    """Split a name into lower-case words: `PatientNo.` and `patient_no` give `patient no`."""
    plain = unicodedata.normalize("NFKD", name[:100].replace("#", " no ").replace("%", " share "))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"[\u0300-\u036f]", "", plain))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def names_patient(name: str) -> bool:
    """Return whether the name suggests a patient's identifier: `patient`, `subject_id`, `MRN`."""
    return _PATIENT.fullmatch(_words(name)) is not None


def names_record(name: str) -> bool:
    """Return whether the name suggests a record's identifier: `id`, `Record ID`, `case_no`."""
    return _RECORD_NUMBER.fullmatch(_words(name)) is not None


def names_identifier(name: str) -> bool:
    """Return whether the name suggests an identifier of any kind."""
    return names_patient(name) or names_record(name) or _words(name).endswith(" id")


def names_personal_detail(name: str) -> bool:
    """Return whether the name suggests the names or contact details of patients or staff."""
    return _PERSONAL.fullmatch(_words(name)) is not None


def names_place(name: str) -> bool:
    """Return whether the name suggests places, among which `NA` is North America or Namibia."""
    return _PLACE.search(_words(name)) is not None


def names_code(name: str) -> bool:
    """Return whether the name suggests clinical codes, as `diagnosis` and `icd9` do."""
    return _CODE.search(_words(name)) is not None


def names_vital_measure(name: str) -> bool:
    """Return whether the name suggests a measure that is never 0 in life, such as cholesterol."""
    return bool(_NEVER_ZERO.search(_words(name))) and not _MAY_BE_ZERO.search(_words(name))


def names_amount(name: str) -> bool:
    """Return whether the name suggests an amount, even if its values look like record numbers."""
    return _AMOUNT.search(_words(name)) is not None
