from tests.support import PLANTED, planted

records = planted


def config(folder):
    return PLANTED | {"decision": {"false_negative": 60, "false_positive": 40}, "budget": {"per_record": 2}}
