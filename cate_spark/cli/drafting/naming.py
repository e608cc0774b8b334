"""What a column's name gives away."""

from __future__ import annotations

import re

_IDENTIFIERS = {"id", "uuid", "guid", "key", "ref", "reference", "identifier"}
_SERIALS = {"no", "nr", "num", "number", "code", "account", "application", "customer", "policy"}
_OPEN_CODES = {"code", "zip", "zipcode", "postcode", "mcc", "sic", "naics", *_IDENTIFIERS}
_CODES = {
    *("type", "category", "class", "kind", "status", "group", "segment", "region", "state", "country"),
    *("branch", "channel", "purpose", "occupation", "education", "industry", "sector"),
}
_PROTECTED = {
    *("sex", "gender", "race", "ethnic", "ethnicity", "religion", "nationality", "citizenship", "foreigner"),
    *("marital", "marriage", "married", "disability", "disabled", "pregnant", "pregnancy", "veteran"),
    *("birth", "birthdate", "birthday", "birthplace", "born", "dob", "yob", "maritalstatus"),
}
_PROTECTED_PHRASES = re.compile(
    r"\b((family|personal|civil) status|foreign worker|national origin|sexual orientation|native country)\b"
)
_PROXIES = {
    *(
        "zip",
        "zipcode",
        "postcode",
        "postal",
        "postalcode",
        "plz",
        "tract",
        "census",
        "county",
        "city",
        "town",
    ),
    *("neighbourhood", "neighborhood", "suburb", "district", "latitude", "longitude", "lat", "lon", "lng"),
    *(
        "surname",
        "lastname",
        "firstname",
        "forename",
        "language",
        "salutation",
        "school",
        "college",
        "university",
    ),
}
_PROXY_PHRASES = re.compile(r"\b(post code|(first|last|given|family) name)\b")
# A car and an account have an age too.
_ABOUT_A_PERSON = {
    *("applicant", "borrower", "client", "customer", "cust", "driver", "insured", "person", "patient"),
    *("policy", "holder", "policyholder", "of", "in", "at", "years", "yrs", "group", "band", "application"),
}


def words(name: str) -> list[str]:
    """`AgeOfVehicle`, `age_of_vehicle` and `Age of vehicle` have the same words."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_identifier(name: str) -> bool:
    return not _IDENTIFIERS.isdisjoint(words(name))


def could_be_identifier(name: str) -> bool:
    """`loan_no` is, if its values all differ. `number_of_loans` never is."""
    return is_identifier(name) or not _SERIALS.isdisjoint(words(name)[-1:])


def is_code(name: str, levels: int) -> bool:
    """Whether a column of this many whole numbers is named as codes are."""
    return not _OPEN_CODES.isdisjoint(words(name)[-1:]) or (
        levels <= 60 and not _CODES.isdisjoint(words(name)[-1:])
    )


def is_protected(name: str) -> bool:
    found = words(name)
    is_persons_age = set(found) - _ABOUT_A_PERSON == {"age"}
    return (
        is_persons_age or not _PROTECTED.isdisjoint(found) or bool(_PROTECTED_PHRASES.search(" ".join(found)))
    )


def is_proxy(name: str) -> bool:
    """Where people live, and what they are called or speak, often tells their race or origin."""
    return not _PROXIES.isdisjoint(words(name)) or bool(_PROXY_PHRASES.search(" ".join(words(name))))
