"""What a column's name says of its cells."""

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


def _words(name: str) -> str:
    """`PatientNo.` and `patient_no` are both `patient no`."""
    plain = unicodedata.normalize("NFKD", name[:100].replace("#", " no ").replace("%", " share "))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"[\u0300-\u036f]", "", plain))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def names_patient(name: str) -> bool:
    """As `patient`, `subject_id` and `MRN` do."""
    return _PATIENT.fullmatch(_words(name)) is not None


def names_record(name: str) -> bool:
    """As `id`, `Record ID` and `case_no` do."""
    return _RECORD_NUMBER.fullmatch(_words(name)) is not None


def names_identifier(name: str) -> bool:
    """Of a patient, a record or anything else."""
    return names_patient(name) or names_record(name) or _words(name).endswith(" id")


def names_personal_detail(name: str) -> bool:
    """A name, a telephone number or an address, of a patient or of staff."""
    return _PERSONAL.fullmatch(_words(name)) is not None


def names_amount(name: str) -> bool:
    """One that may count up, or have seven digits, as a record number does."""
    return _AMOUNT.search(_words(name)) is not None
