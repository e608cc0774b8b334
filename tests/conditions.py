"""Conditions and tables for them, typed and as text: some with known answers, and random ones."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa

from cate_spark.conditions.condition import Condition

TYPED = {
    "id": [1, 2, 3, 4],
    "consent": [True, False, None, True],
    "flag": [1, 0, None, 0],
    "amount": [25000.5, 9000.0, float("nan"), -300.0],
    "Credit Limit": [100000, 800, 5, 0],
    "state": ["CA", "NY", None, "CA"],
    "zip": ["02134", "10001", None, "94105"],
    "opened": [dt.date(2024, 1, 31), dt.date(2023, 6, 1), None, dt.date(2024, 3, 1)],
}
TEXT = """id,consent,flag,amount,Credit Limit,state,zip,opened
1,TRUE,1.0,"$25,000.50",100000,CA,02134,31.01.2024
2,no,0,9000,800,NY,10001,2023-06-01
3,,NA,12x,5,,,soon
4, Y,0,(300),0, ca ,94105,2024/03/01
"""
TRUE_FOR = {
    "consent": [1, 4],
    "NOT consent": [2],
    "(flag) OR (consent AND amount < 0)": [1, 4],
    "consent = 1 AND flag <> true": [4],
    "NOT coalesce(consent, false)": [2, 3],
    "amount > 25000": [1],
    "25000 >= AMOUNT -- the amount's limit": [2, 4],
    "amount BETWEEN 0 AND `credit limit`": [1],
    "amount / `Credit Limit` > 1 OR id = 4": [2, 4],
    "1 / (id - 1) > 0.4": [2, 3],
    "state <> 'CA'": [2],
    "state NOT IN ('NY', \"TX\") AND zip LIKE '02%'": [1],
    "state IS NULL AND 'state' = 'state'": [3],
    "substr(zip, 1, 1) = '0'": [1],
    "opened >= '2024-01-31'": [1, 4],
    "opened < DATE '2024-03-01' - INTERVAL 60 DAYS": [2],
    "to_date(opened) >= DATE '2024-01-31'": [1, 4],
    "year(opened) = 2024 AND datediff('2024-02-01', opened) = 1": [1],
    "1 / (id - 1) > 0.4 AND 1 / (id - 1) < 0.9": [3],
    "months_between(date_add(opened, 1), opened) > 0": [1, 2, 4],
    "amount > `Credit Limit`": [2],
    "id + 2 % 2 * 3 = 1 OR id = flag IS NULL": [1, 3],
    "isnan(amount)": [3],
    "coalesce(amount, 0) >= 0": [1, 2, 3],
    "length('o''hara') = 6 AND 'o''hara' = \"o'hara\" AND 'o' 'hara' = 'ohara' AND id = 1": [1],
    "true": [1, 2, 3, 4],
}

EXACT = ("code",)
DAYS = [dt.date(2024, 1, 31), dt.date(2024, 2, 29), dt.date(2023, 2, 28), dt.date(2024, 3, 1)]
DAYS += [dt.date(1969, 12, 31), dt.date(2024, 3, 10), dt.date(2023, 12, 31), dt.date(9999, 12, 31)]
TIMES = [dt.time(0), dt.time(23, 59, 59), dt.time(12, 30), dt.time(4, 5, 6)]
WORDS = ["CA", "ca", "NY", "O'Hara", "a%b", "a_b", "a\\b", "Größe", "North East", "x\ny", "${x}", "😀b"]


def _amount(value):
    return [str(value), f" {value} ", f"${value:,}" if value >= 0 else f"({-value:,})"]


def _day(value):
    return [
        value.isoformat(),
        value.strftime("%d.%m.%Y"),
        value.strftime("%Y/%m/%d"),
        value.strftime("%d %b %Y"),
    ]


# Each column's type, its values, and the ways in which a text file might write a value.
COLUMNS = {
    "age": (pa.int32(), [0, 1, 2, 3, 18, 65, -7, 2_000_000_000], _amount),
    "amount": (pa.float64(), [0.0, -0.0, 0.1, 0.2, 0.3, 1.0, 2.5, -2.5, 1.005, 18.0, 25000.5], _amount),
    "Credit Limit": (
        pa.decimal128(12, 2),
        [Decimal(x) for x in ("0.00", "0.30", "18.00", "25000.50")],
        _amount,
    ),
    "rate": (pa.float32(), [0.1, 0.3, 0.35, 1.0, 0.12345678], _amount),
    "account": (pa.int64(), [1234567890123456789, 1234567890123456788, 18], lambda value: [str(value)]),
    "consent": (
        pa.bool_(),
        [True, False],
        lambda value: ["true", "Y", "yes", "1"] if value else ["FALSE", "n", "0"],
    ),
    "opened": (pa.date32(), DAYS, _day),
    "closed": (pa.date32(), DAYS, _day),
    "seen": (
        pa.timestamp("us", "UTC"),
        [dt.datetime.combine(day, time, dt.timezone.utc) for day in DAYS[:5] for time in TIMES],
        lambda value: [value.isoformat(), value.astimezone(dt.timezone(dt.timedelta(hours=-5))).isoformat()],
    ),
    "tenure": (
        pa.duration("us"),
        [dt.timedelta(18), dt.timedelta(2.5)],
        lambda value: [str(value / dt.timedelta(1))],
    ),
    "state": (pa.string(), WORDS, lambda value: [value, f" {value}\t"]),
    "town": (pa.string(), WORDS, lambda value: [value]),
    "code": (pa.string(), ["042", "42", "A1", "a1"], lambda value: [value]),
    "mixed": (
        pa.string(),
        ["12x", "NA", "18", "1e2", "2024-03", "2024", "29/02/2024", "30/02/2024", "2024-02-29", "y", "ca"],
        lambda value: [value],
    ),
}

# What each placeholder may become. The first of each pair ends the recursion.
GRAMMAR = {
    "n": (
        "age ; amount ; `Credit Limit` ; rate ; tenure ; mixed ; {k}",
        "({n} + {n}) ; ({n} - {n}) ; {n} * {n} ; {n} / {n} ; ({n} % {n}) ; - ({n}) ; abs({n}) ; round({n}) ; "
        "round({n}, 2) ; round({n}, -1) ; floor({n}) ; ceil({n}) ; sign({n}) ; sqrt({n}) ; ln({n}) ; log10({n}) ; "
        "exp(sign({n})) ; pow({n}, 2) ; ({n} div {n}) ; least({n}, {n}) ; greatest({n}, {n}, {n}) ; "
        "coalesce({n}, {n}) ; nullif({n}, {n}) ; if({b}, {n}, NULL) ; CASE WHEN {b} THEN {n} ELSE {n} END ; "
        "CASE {t} WHEN {s} THEN {n} WHEN {s} THEN {n} END ; CAST({n} AS INT) ; CAST({n} AS DECIMAL(6, 1)) ; "
        "double({n}) ; int({b}) ; length({t}) ; instr({t}, {s}) ; {part}({d}) % 7 ; extract(YEAR FROM {d}) - 2022 ; "
        "datediff({d}, {d}) ; months_between({d}, {d}) ; ({d} - {d}) ; account % 10 ; "
        "bigint(seen) % 7 ; double(substr(mixed, 1, 2))",
    ),
    "t": (
        "state ; town ; code ; mixed ; {s}",
        "lower({t}) ; upper({t}) ; trim({t}) ; ltrim({t}) ; rtrim({t}) ; substr({t}, {i}) ; substr({t}, {i}, {n}) ; "
        "left({t}, {i}) ; right({t}, {i}) ; concat({t}, {t}) ; ({t} || {s}) ; replace({t}, {s}, {s}) ; "
        "coalesce({t}, {t}) ; nullif({t}, {s}) ; if({b}, {t}, {t}) ; least({t}, {t}) ; CAST(state AS STRING)",
    ),
    "d": (
        "opened ; closed ; seen ; mixed ; DATE {day} ; TIMESTAMP '2024-02-29 12:30:00'",
        "to_date({d}) ; CAST({d} AS DATE) ; date_add({d}, {i}) ; date_sub({d}, {n}) ; add_months({d}, {i}) ; "
        "last_day({d}) ; ({d} + INTERVAL {i} {unit}) ; ({d} - INTERVAL 1 YEAR 2 MONTHS) ; ({d} + {i}) ; "
        "coalesce({d}, {d}) ; greatest({d}, {d}) ; to_date(mixed, 'dd/MM/yyyy') ; to_date(left(mixed, 7)) ; "
        "current_date",
    ),
    "b": (
        "consent ; mixed ; consent = 1 ; consent <> false ; account = 1234567890123456789 ; code IN (42, '042')",
        "{n} {op} {n} ; {n} {op} {k} ; {n} {op} {k} ; {t} {op} {t} ; {t} {op} {s} ; {d} {op} {d} ; {d} {op} {day} ; "
        "({b} AND {b}) ; ({b} OR {b}) ; (NOT ({b})) ; {n} {not} BETWEEN {n} AND {n} ; {d} BETWEEN {day} AND {d} ; "
        "{n} {not} IN ({k}, {k}, NULL) ; {n} IN (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 18) ; {t} {not} IN ({s}, {s}) ; "
        "{n} IN ({n}, {n}) ; {n} IS {not} NULL ; {t} IS {not} NULL ; {d} IS NULL ; ({b}) IS {not} TRUE ; "
        "({b}) IS FALSE ; {t} {not} LIKE {like} ; {t} ILIKE {like} ; {t} {not} RLIKE {regex} ; "
        "{t} {not} LIKE ANY ({like}, {like}) ; {t} LIKE 'a!%_' ESCAPE '!' ; startswith({t}, {s}) ; "
        "endswith({t}, {s}) ; "
        "contains({t}, {s}) ; coalesce({b}, {b})",
    ),
    "k": ("0 ; 1 ; 2 ; 3 ; 18 ; -2.5 ; 0.3 ; 0.35 ; 1.01 ; 25000.5 ; 1e2", ""),
    "i": ("0 ; 1 ; 2 ; -1 ; -3 ; 12 ; 30", ""),
    "s": (
        r"""'CA' ; 'ca' ; "NY" ; 'o''hara' ; 'O\'Hara' ; '' ; ' ' ; 'a' ; 'b' ; r'a\b' ; '${{x}}' ; 'GRÖSSE'""",
        "",
    ),
    "day": ("'2024-01-31' ; '2024-02-29' ; '2023-02-28' ; '1970-01-01'", ""),
    "like": (r"'c%' ; '_A' ; '%b' ; 'a\%b' ; 'a\__' ; 'a\\\\b' ; 'x_y' ; '_b' ; '%' ; 'GRÖ%'", ""),
    "regex": (
        r"'^[A-Z]{{2}}$' ; r'^\d+' ; '(?i)^ca|y$' ; 'x.y' ; r'^\w+$' ; r'\s' ; '^.b' ; '[^a-z]+?a'",
        "",
    ),
    "part": ("year ; quarter ; month ; day ; dayofweek ; weekday ; dayofyear ; hour ; minute", ""),
    "unit": ("DAYS ; MONTH ; YEARS ; WEEK ; HOURS", ""),
    "op": ("= ; <> ; < ; <= ; > ; >= ; <=> ; IS DISTINCT FROM", ""),
    "not": (" ; NOT", ""),
}


class _Expansions:
    def __init__(self, random, depth):
        self.random, self.depth = random, depth

    def __getitem__(self, symbol):
        leaves, forms = GRAMMAR[symbol]
        options = forms if forms and self.random.random() < self.depth / 2 else leaves
        return self.random.choice(options.split(" ; ")).format_map(_Expansions(self.random, self.depth - 1))


def random_condition(random, depth=2.3):
    """Its negation tells false from null, so half are negated."""
    return random.choice(["{b}", "NOT ({b})"]).format_map(_Expansions(random, depth))


def random_tables(random, size):
    """One table, typed and as text."""
    typed, text = {}, {}
    for name, (kind, values, spellings) in COLUMNS.items():
        cells = [None if random.random() < 0.15 else random.choice(values) for _ in range(size)]
        blanks = [None, "", " "] if kind == pa.string() else [None, "", "NA", "null"]
        typed[name] = pa.array(cells, kind)
        text[name] = pa.array([random.choice(blanks if cell is None else spellings(cell)) for cell in cells])
    return pa.table(typed), pa.table(text)


def without_spark(sql, table):
    condition = Condition(sql, table.column_names)
    return condition.evaluate({name: table[name] for name in condition.names}, len(table), EXACT)
