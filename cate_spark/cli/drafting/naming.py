"""Guesses from a column's name: whether it is an id, a category code, a protected attribute or a proxy for one."""

from __future__ import annotations

import re

_IDENTIFIERS = {"id", "uuid", "guid", "key", "ref", "reference", "identifier"}
_SERIALS = {"no", "nr", "num", "number", "code", "account", "application", "customer", "policy"}
_ALWAYS_CODES = {"code", "zip", "zipcode", "postcode", "mcc", "sic", "naics", *_IDENTIFIERS}
_CODES = {
    "type", "category", "class", "kind", "status", "group", "segment", "region", "state", "country",
    "branch", "channel", "purpose", "occupation", "education", "industry", "sector",
}  # fmt: skip
_MOST_CODES = 60  # the most distinct values at which a word of _CODES still marks a column as a code
_PROTECTED = {
    "sex", "gender", "race", "ethnic", "ethnicity", "religion", "nationality", "citizenship", "foreigner",
    "marital", "marriage", "married", "disability", "disabled", "pregnant", "pregnancy", "veteran",
    "birth", "birthdate", "birthday", "birthplace", "born", "dob", "yob", "maritalstatus",
}  # fmt: skip
_PROTECTED_PHRASES = re.compile(
    r"\b((family|personal|civil) status|foreign worker|national origin|sexual orientation|native country)\b"
)
# Where people live, and what they are called or speak, often tells their race or origin.
_PROXIES = {
    "zip", "zipcode", "postcode", "postal", "postalcode", "plz", "tract", "census", "county", "city", "town",
    "neighbourhood", "neighborhood", "suburb", "district", "latitude", "longitude", "lat", "lon", "lng",
    "surname", "lastname", "firstname", "forename", "language", "salutation", "school", "college", "university",
}  # fmt: skip
_PROXY_PHRASES = re.compile(r"\b(post code|(first|last|given|family) name)\b")
# The words that may stand beside "age" when it is a person's. A car and an account have an age too.
_ABOUT_A_PERSON = {
    "applicant", "borrower", "client", "customer", "cust", "driver", "insured", "person", "patient",
    "policy", "holder", "policyholder", "of", "in", "at", "years", "yrs", "group", "band", "application",
}  # fmt: skip


def words(name: str) -> list[str]:
    """Returns a name's words in lower case, which are the same for `AgeOfVehicle` and `age_of_vehicle`."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_identifier(name: str) -> bool:
    """Returns whether the name has a word such as `id` or `key`."""
    return not _IDENTIFIERS.isdisjoint(words(name))


def could_be_identifier(name: str) -> bool:
    """Returns whether the name would suit a column of unique ids, as `loan_no` does and `number_of_loans` does not."""
    return is_identifier(name) or not _SERIALS.isdisjoint(words(name)[-1:])


def is_code(name: str, levels: int) -> bool:
    """Returns whether the name suggests that an integer column is categorical. `levels` counts its distinct values."""
    last_word = set(words(name)[-1:])
    return bool(last_word & _ALWAYS_CODES or (levels <= _MOST_CODES and last_word & _CODES))


def is_protected(name: str) -> bool:
    """Returns whether the name is that of a protected attribute, such as sex, race or a person's age."""
    found = words(name)
    is_persons_age = set(found) - _ABOUT_A_PERSON == {"age"}
    return bool(
        is_persons_age or _PROTECTED.intersection(found) or _PROTECTED_PHRASES.search(" ".join(found))
    )


def is_proxy(name: str) -> bool:
    """Returns whether the name is that of a likely stand-in for a protected attribute, such as a postcode."""
    return not _PROXIES.isdisjoint(words(name)) or bool(_PROXY_PHRASES.search(" ".join(words(name))))
