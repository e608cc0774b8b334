import bz2
import csv
import datetime as dt
import gzip
import io
import random
import shutil
import struct
import zipfile
from xml.sax.saxutils import escape

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cate_spark.config.operations import TextFormat
from cate_spark.config_file.config import Config
from cate_spark.data.cells import to_days, to_numbers
from cate_spark.errors import ConfigError, DataError
from cate_spark.readers import delimited, workbooks
from cate_spark.readers.layout import FOOTNOTE, TOTALS
from cate_spark.readers.tables import open_parts, read_head, read_part
from cate_spark.storage import locations
from cate_spark.storage.locations import digest_files, list_files


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


def head(location, expected=(), **text):
    return read_head(str(location), TextFormat(**text), 10**6, expected).to_pydict()


def rows(parts, names):
    """Each row's cells and then its problem. The first name is the id."""
    blocks = [block for part in parts for block in read_part(part, names, {names[0]: "id"})]
    return [
        row
        for columns, problems in blocks
        for row in zip(*(c.to_pylist() for c in [*columns, problems]), strict=True)
    ]


def read(location, *names, **text):
    return rows(open_parts(location, names, TextFormat(**text)), names)


def numbers(cells):
    values, unreadable = to_numbers(pa.array(cells, pa.string()))
    return ["unreadable" if bad else value for value, bad in zip(values.tolist(), unreadable, strict=True)]


def workbook(last_row="", after="", **sheets):
    def cell(value):
        text = f'<c t="inlineStr"><is><t>{escape(str(value))}</t></is></c>'
        return text if isinstance(value, str) else f"<c><v>{value}</v></c>"

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        listed = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
        archive.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{RELATION}"><sheets>{listed}</sheets></workbook>'
        )
        links = {"_rels/.rels": [("book", "officeDocument", "xl/workbook.xml")]}
        links["xl/_rels/workbook.xml.rels"] = [
            (name, "worksheet", f"worksheets/{name}.xml") for name in sheets
        ]
        for path, own in links.items():
            body = "".join(
                '<Relationship Id="{}" Type="{r}/{}" Target="{}"/>'.format(*link, r=RELATION) for link in own
            )
            archive.writestr(path, f"<Relationships>{body}</Relationships>")
        for name, table in sheets.items():
            body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in table)
            archive.writestr(
                f"xl/worksheets/{name}.xml",
                f"<worksheet><sheetData>{body}{last_row}</sheetData>{after}</worksheet>",
            )
    return content.getvalue()


RELATION = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
NOTES = ["plain", "Zürich", "a, b; c|d", 'say "hi"', "two\nlines", '5" disk', "tab\there", "NA"]


def rewritten(records, rng):
    """The records as one of many programs would save them, and the encoding to read them with."""
    comma, order = rng.random() < 0.5, rng.sample(range(4), 4)
    style = rng.choice(["{:.2f}", "{:,.2f}", "{:,.2f} €", "{:.2f}%", "{:.9E}"])
    marks = str.maketrans(",.", rng.choice([".,", "\u00a0,"]) if comma else ",.")
    case = rng.choice([str.upper, str.title, "{} ".format])
    table = [[case(name) for name in ("id", "amount", "note", "count")]]
    table += [
        [key, style.format(amount).translate(marks), note, count] for key, amount, note, count in records
    ]
    table = [[row[position] for position in order] for row in table]
    if rng.random() < 0.3:
        table = [[number - 1 if number else "", *row] for number, row in enumerate(table)]
    table.insert(rng.randint(1, len(table)), rng.choice([[], [""] * len(table[0])]))
    padding = [""] * (len(table[0]) - 1) * rng.randint(0, 1)
    table[:0] = rng.choice([[], [["Loans, by month; 2024", *padding], []], [["Year", 2024, *padding[1:]]]])
    text = io.StringIO()
    quoting, delimiter = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(",;\t|")
    line_end = rng.choice(["\n", "\r\n"] + ["\r"] * (quoting == csv.QUOTE_ALL))
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=line_end).writerows(table)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    content = text.getvalue().removesuffix(rng.choice(["", line_end])).encode(encoding)
    return rng.choice([bytes, gzip.compress])(content), "cp1252" if encoding == "cp1252" else "utf-8"


@pytest.mark.parametrize("seed", range(40))
def test_a_rewritten_file_reads_as_the_clean_one(saved, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", rng.choice([301, 1 << 20]))
    records = [
        (f"{n:03}", rng.randint(-(10**7), 10**7) / 100, rng.choice(NOTES), rng.randint(0, 9))
        for n in range(25)
    ]
    content, encoding = rewritten(records, rng)
    table = head(saved(content), rng.choice([(), ("id", "amount")]), encoding=encoding)
    table = {name.lower(): cells for name, cells in table.items()}
    assert len(table) == 4
    assert (
        list(zip(table["id"], numbers(table["amount"]), table["note"], numbers(table["count"]), strict=True))
        == records
    )


def test_blocks_may_end_anywhere(saved, monkeypatch):
    location = saved('id,note\r\n1,"a,""b""\r\né"\r\n2,5" disk\r\n"3",""\r\n')
    for size in range(1, 20):
        monkeypatch.setattr(delimited, "BLOCK_BYTES", size)
        assert read(location, "id", "note") == [
            ("1", 'a,"b"\r\né', None),
            ("2", '5" disk', None),
            ("3", None, None),
        ]


@pytest.mark.parametrize("note", ["plain", '"one\nor, two\nlines"'])
def test_stretches_of_a_file_add_up_to_the_whole(saved, note):
    lines = (f"{n},é,{note if n % 50 == 0 else 'x'}\n" for n in range(600))
    location = saved(("Title\nid,town,note\n" + "".join(lines)).encode("utf-8-sig"))
    [whole] = open_parts(location, ["id"], TextFormat("cp1252"))
    assert len(whole.split(300)) > 5
    assert rows(whole.split(300), whole.names) == rows([whole], whole.names)


def test_row_groups_add_up_to_the_whole(tmp_path):
    pq.write_table(pa.table({"id": range(1000)}), tmp_path / "t.parquet", row_group_size=70)
    [whole] = open_parts(str(tmp_path), [], TextFormat())
    stretches = whole.split(whole.file.size // 4)
    assert len(stretches) > 3
    assert rows(stretches, ["id"]) == [(n, None) for n in range(1000)]


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\nid;x;y\na;1;2\nb;3;4\n",
        "id,x,y,\na,1,2\nb,3,4\n",
        "id,x,y\na,1,2,\nb,3,4,\n",
        'id, x, y\na, "1", 2\nb, 3, 4\n',
        "id,x,y\n,EUR,years\na,1,2\nb,3,4\n",
        "id,x,y\n,-,-\na,1,2\nb,3,4\n",
        "id,x,y\nAccount,Income,Age\na,1,2\nb,3,4\n",
        ",Bureau,\nid,x,y\na,1,2\nb,3,4\n",
        "id,x,y\na,1,2\n  \n,,\nid,x,y\nb\0,3,4\n",
        "id,x,y\na,1,2\nb,3,4\nGrand Total,4,6\n\nSource: the ledger,,\n",
    ],
)
def test_what_stands_around_the_records_is_left_out(saved, content):
    for expected in ((), ("id", "x")):
        assert head(saved(content), expected) == {"id": ["a", "b"], "x": ["1", "3"], "y": ["2", "4"]}


def test_rows_that_are_no_records_have_a_problem(saved):
    location = saved("id,x,y\n1,12x,5\nSubtotal,1,5\n,,6\n2,3\n3,4,7\nTOTAL:,5,18\nAll sums are in EUR,,\n")
    problems = {key: problem for key, _, problem in read(location, "id", "x")}
    ragged = "the header has 3 cells, but the row starting '2,3' has 2"
    assert problems == {
        **dict.fromkeys(["1", None, "3"]),
        **{"Subtotal": TOTALS, "2": ragged, "TOTAL:": TOTALS, "All sums are in EUR": FOOTNOTE},
    }
    with pytest.raises(DataError, match=ragged):
        head(location)
    assert read_head(location, TextFormat(), 3, skip_ragged=True)["id"].to_pylist() == ["1", "Subtotal", None]


def test_total_can_be_a_category(saved):
    assert head(saved("loss,x\nTotal,1\nPartial,2\nTotal,3\n"))["x"] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("content", "decimal", "expected"),
    [
        ("id;x\na;1.234\nb;0,5\n", None, [1234, 0.5]),
        ("id;x\na;1.234\nb;0.5\n", None, [1.234, 0.5]),
        ("id;x;y\na;1.234;0,5\n", None, [1234]),
        ("id;x\na;$1,200\n", None, [1200]),
        ('id,x\na,"1,234"\nb,1.234\n', None, [1234, 1.234]),
        ('id,x\na,"1,5"\nb,2.5\n', None, ["unreadable", 2.5]),
        ("id;x\na;1,5\nb;2,5\nc;3.5\n", None, [1.5, 2.5, "unreadable"]),
        ("id;x\na;1.234\n", ",", [1234]),
        ("id;x\na;1,234\nb;1,5\n", ".", [1234, "unreadable"]),
    ],
)
def test_the_decimal_mark_is_the_files_own(saved, content, decimal, expected):
    assert numbers(head(saved(content), ["id", "x"], decimal=decimal)["x"]) == expected


def test_the_decimal_mark_holds_for_later_blocks(saved, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 40)
    location = saved("id;x\n" + "a;1\n" * 30 + "a;0,5\n" * 30 + "a;2.5\n" * 30 + "1.000;1.000\n")
    ids, cells, _ = zip(*read(location, "id", "x"), strict=True)
    assert numbers(cells) == [1] * 30 + [0.5] * 30 + ["unreadable"] * 30 + [1000]
    assert ids[-1] == "1.000"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("02/01/1970 13/01/1970", [1, 12]), ("2/1/1970 1/13/1970", [31, 12]), ("02/01/1970 03/01/1970", [])],
)
def test_the_order_of_day_and_month_is_the_files_own(saved, cells, expected):
    days, unreadable = to_days(pa.array(head(saved("\n".join(["day", *cells.split()])))["day"]))
    assert days[~unreadable].tolist() == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("id;x\n1;1.234\n", "'1.234'.*`decimal"),
        ("id,x\n1,Zürich\n".encode("cp1252"), "`encoding"),
        ("id,x\n1,2\n".encode("utf-16le"), "`encoding: utf-16le`"),
        ("a,30.8,0\nb,?,1\nc,2,1\n", "has no header"),
        ('id,x\n1,"open\n2,3\n', "never closed"),
        ('id,x\n1,"open\n2,3\n3,"shut"\n', "never closed, in the row that starts '1,"),
        ("id,x,x\n1,2,3\n", "2 columns could be 'x'"),
        ("id,x\n1,2\nx,id\n3,4\n", "second header"),
        (gzip.compress(b"id,x\n" + b"1,2\n" * 99)[:-9], "cut short"),
        (b"PAR1 and no more", "not a whole Parquet file"),
        (b"PK\x03\x04 and no more", "cannot be read as a workbook"),
        ('{"id": 1, "x": 2}\n', "JSON"),
        ("\n \n", "blank"),
        ("id x\n1 2,5\n2 3,5\n", "separated by spaces"),
        ("Loans of 2024\n\nid   x\n 1   2\n", "separated by spaces"),
        ("id,x\n1,7,2\n2,8,3\n3,9,4,5\n", "has 2 cells, but its rows have 3"),
        ("id,x\n" + "1,7,\n" * 300 + "2,8,3\n", "has 2 cells, but its rows have 3"),
        ("id,x\n" + '1,"say \\"a, b\\" now"\n' * 2, "`escape: "),
        ('{"id": 1, "x": 2}\n' * 9000, "JSON"),
        (bytes(12) + b"\xc2\xea\x81\x60", "another program's own format"),
        ("A11 6 A34 1169\nA12 48 A32 5951\nA14 12 A34 2096\n", "separated by spaces.*also has no header"),
        ("   1   6   4 \n   2  48   2 \n   4  12   4 \n", "separated by spaces.*also has no header"),
        ("a b c\n1 2 3\n4 5 6\n", "separated by spaces. Save it with commas, semicolons, tabs or pipes.$"),
        ("id^x\n1^2\n", "separated by carets"),
        ('"id","x"\n"1",7,2\n"2",8,3\n', "has 2 cells, but its rows have 3"),
        ('id,x\n1,"a\\""\n2,3\n', "`escape: "),
        ("", "empty"),
        (",".join(f"c{n}" for n in range(20_001)), "limit is 20,000"),
        ("id,x\n1," + "y" * 8_500_000, "4,000,000 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_their_cause(saved, content, words):
    with pytest.raises(DataError, match=words) as refusal:
        read(saved(content), "id", "x")
    assert "t.csv" in str(refusal.value)


@pytest.mark.parametrize(
    "encoding", ["latin-1", "latin_1", "utf-8-sig", "utf_16", "cp850", "mac_roman", "cp500"]
)
def test_pythons_names_of_encodings(saved, encoding):
    text = Config({"encoding": encoding}).operations.text
    location = saved("id,town\n1,Zürich\n".encode(encoding))
    assert head(location, encoding=text.encoding)["town"] == ["Zürich"]


@pytest.mark.parametrize(
    "setting",
    [
        {"encoding": "base64"},
        *({"date_format": f} for f in ("dayfirst", "DD/MM", "%d/%m/%Q", "DD/DD/YYYY", "")),
    ],
)
def test_a_bad_text_format_is_refused(setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        _ = Config(setting).operations


def test_only_the_number_columns_that_are_read_bear_on_the_decimal_mark(saved):
    def columns(rows, roles):
        [part] = open_parts(saved("x;code;y\n" + rows), ["x"], TextFormat())
        return [c.to_pylist() for c in next(read_part(part, ["x", "code"], roles)).columns]

    words = "2,085;2.1;\n" + "1;beta;\n" * 3
    for rows, roles in [("2,085;;2.1\n", {}), ("2,085;2.1;\n", {"code": "category"}), (words, {})]:
        with pytest.raises(DataError, match="`decimal"):
            columns(rows, roles)
    assert columns("2,5;250.10;\n1;1,50;\n", {"code": "exact"}) == [["2.5", "1"], ["250.10", "1,50"]]
    assert columns(words + "0,5;1,2;\n", {})[1] == ["2.1", "beta", "beta", "beta", "1,2"]


@pytest.mark.parametrize(
    ("date_format", "cell", "moment"),
    [
        ("DD/MM/YYYY", "03/04/2023", (2023, 4, 3)),
        ("%d/%m/%Y", "3/4/2023 12:00", (2023, 4, 3, 12)),
        ("mm/dd/yy", "03/04/23", (2023, 3, 4)),
        ("MM.DD.YYYY", "03.04.2023", (2023, 3, 4)),
        ("YYYYMMDD", "20230403", (2023, 4, 3)),
        ("DD-MON-YY", "03-APR-23", (2023, 4, 3)),
        ("MMM-YYYY", "Dec-2011", (2011, 12, 1)),
        ("dd/MM/yyyy'T'HH:mm:ss", "03/04/2023T18:00:00", (2023, 4, 3, 18)),
        ("M/d/yyyy h:mm a", "4/3/2023 6:00 PM", (2023, 4, 3, 18)),
    ],
)
def test_a_date_format_holds_in_every_kind_of_file(saved, tmp_path, date_format, cell, moment):
    pq.write_table(pa.table({"id": [cell], "day": [cell]}), tmp_path / "t.parquet")
    sheet = workbook(Days=[["id", "day"], [cell, cell]])
    text = Config({"date_format": date_format}).operations.text
    for location in (saved(f"id,day\n{cell},{cell}\n"), saved(sheet, "t.xlsx"), str(tmp_path / "t.parquet")):
        [(key, day, _)] = read(location, "id", "day", date_format=text.date_format)
        assert key == cell
        assert to_days(pa.array([day]))[0] == (dt.datetime(*moment) - dt.datetime(1970, 1, 1)) / dt.timedelta(
            1
        )


def test_a_date_format_spares_amounts_and_impossible_dates(saved):
    table = head(saved("x,day\n20230403,20230403\n5,20230403\n7,20230230\n"), date_format="YYYYMMDD")
    assert table == {"x": ["20230403", "5", "7"], "day": ["2023-04-03", "2023-04-03", "20230230"]}


def test_escaped_quotes_are_read_or_the_key_is_named(saved, monkeypatch):
    location = saved("\n".join(["id,note", r'1,"say \"hi\", then"', r"2,C:\temp", r'3,"a,\\"', r"4,\N", ""]))
    assert "`escape: '\\'`" in read(location, "id", "note")[-1][-1]
    for size in range(1, 30):
        monkeypatch.setattr(delimited, "BLOCK_BYTES", size)
        assert head(location, escape="\\")["note"] == ['say "hi", then', r"C:\temp", "a,\\", r"\N"]


def test_a_merged_name_is_on_each_row_and_a_merged_amount_on_one(saved):
    merges = '<mergeCells><mergeCell ref="B3:B4"/><mergeCell ref="D3:D4"/></mergeCells>'
    table = [["product", "column", "price"], ["bureau", "score", 3], ["", "late", ""], ["", "income", 4]]
    cell = '<c r="{}{}" t="inlineStr"><is><t>{}</t></is></c>'.format
    sheet = "".join(
        f'<row r="{n}">{"".join(cell(c, n, v) for c, v in zip("BCD", row, strict=True) if v)}</row>'
        for n, row in enumerate(table, 2)
    )
    found = head(saved(workbook(sheet, merges, Prices=[]), "t.xlsx"))
    assert (found["product"], found["price"]) == (["bureau", "bureau", None], ["3", None, "4"])


def test_a_stray_cell_far_away_is_refused_before_the_sheet_is_loaded(saved):
    table = [["id", "x"], [1, 2]]
    stray = '<row r="1048576"><c r="CQ1048576"{}</row>'.format
    with pytest.raises(DataError, match="reaches to CQ1048576"):
        head(saved(workbook(stray("><v>1</v></c>"), Data=table), "t.xlsx"))
    assert head(saved(workbook(stray(' s="0"/>'), Data=table), "t.xlsx")) == {"id": ["1"], "x": ["2"]}


def test_an_unknown_encoding_is_a_config_error(saved):
    with pytest.raises(ConfigError, match="`encoding`: 'klingon'"):
        head(saved("id\n1\n"), encoding="klingon")


def test_repeated_names_matter_only_if_wanted(saved):
    assert head(saved("id,x,x\n1,2,3\n"), ["id"]) == {"id": ["1"]}


def test_a_file_may_lack_a_column_but_not_rename_it(saved, tmp_path):
    saved("id,income\n1,5\n", "a.csv")
    saved("ID\n2\n", "b.csv")
    assert head(tmp_path, ["id"]) == {"id": ["1", "2"], "income": ["5", None]}
    saved("id,incom\n3,6\n", "c.csv")
    with pytest.raises(DataError, match=r"a\.csv lacks the column 'incom'.*'income' instead"):
        head(tmp_path, ["id"])


def test_a_workbook_gives_the_sheet_with_the_names(saved, monkeypatch):
    prices = [["Price list"], ["product", "price"], ["a", 1.125], [7, "1,5"], ["c", 2], ["Total", 4.625]]
    location = saved(workbook(About=[["text"] * 9] * 9, Prices=prices, Empty=[]), "t.xlsx")
    assert head(location, ["product", "price"]) == {
        "product": ["a", "7", "c"],
        "price": ["1.125", "1.5", "2"],
    }
    with pytest.raises(DataError, match="several sheets: 'May', 'June'"):
        head(saved(workbook(May=prices, June=prices), "two.xlsx"), ["product", "price"])
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 100)
    with pytest.raises(DataError, match="limit for a workbook"):
        head(location)


def test_folders_and_patterns(saved, tmp_path):
    for name in ("[1]/a.csv", "[1]/day=2/b.csv", "[1]/_SUCCESS", "[1]/.a.crc", "[1]/_temporary/c.csv"):
        saved("id\n1\n", name)
    (tmp_path / "link").symlink_to(tmp_path / "[1]")
    for location in (tmp_path / "[1]", f"file://{tmp_path}/[1]/*", tmp_path / "link"):
        assert [file.name for file in list_files(str(location))] == ["a.csv", "day=2/b.csv"]
    assert head(tmp_path / "[1]") == {"id": ["1", "1"], "day": [None, "2"]}
    with pytest.raises(DataError, match="no file or folder"):
        head(tmp_path / "*.parquet")
    saved("{}", "[1]/_delta_log/0.json")
    with pytest.raises(DataError, match="Delta table"):
        head(tmp_path / "[1]")


def test_other_file_systems():
    with fsspec.open("memory://bucket/night/a.csv", "wb") as file:
        file.write(b"id\n1\n")
    assert head("memory://bucket/night") == head("memory://bucket/*/a.csv") == {"id": ["1"]}
    with pytest.raises(DataError, match="Cannot reach nowhere://"):
        head("nowhere://bucket/night")


@pytest.mark.parametrize("hashed_whole", [0, 1 << 20])
def test_a_digest_changes_with_an_edit_and_not_with_a_copy(saved, tmp_path, monkeypatch, hashed_whole):
    def current(folder):
        return digest_files(list_files(str(tmp_path / folder)))

    monkeypatch.setattr(locations, "_HASHED_WHOLE_BYTES", hashed_whole)
    saved("id\n1\n", "first/a.csv")
    pq.write_table(pa.table({"id": [1]}), tmp_path / "first/b.parquet")
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    assert current("copy") == current("first")
    saved("id\n2\n", "copy/a.csv")
    assert current("copy") != current("first")
    saved("id\n1\n", "copy/a.csv")
    pq.write_table(pa.table({"id": [2]}), tmp_path / "copy/b.parquet")
    assert current("copy") != current("first")


@pytest.mark.parametrize(
    ("name", "shape", "column", "first"),
    [
        ("bank-full_semicolon.csv", (45211, 17), "balance", 2143),
        ("german.csv", (1000, 21), "credit_amount", 1169),
        ("heloc_dataset_v1.xlsx", (10459, 24), "ExternalRiskEstimate", 55),
        ("home_credit_tab_separated.csv", (5000, 122), "AMT_CREDIT", 406597.5),
        ("lending_club_loansData_percent.csv", (2500, 14), "Interest.Rate", 8.9),
        ("taiwan_two_header_rows.csv", (30000, 25), "LIMIT_BAL", 230000),
        ("thomas_Loan_Data.csv", (1225, 15), "DHVAL", 14464),
    ],
)
def test_public_files_as_they_were_saved(public_data, name, shape, column, first):
    table = read_head(str(public_data / "as_saved" / name), TextFormat(), 10**6)
    values, unreadable = to_numbers(table[column])
    assert (table.shape, values[0], unreadable.any()) == (shape, first, False)


def test_public_files_with_no_header_and_with_two(public_data):
    with pytest.raises(DataError, match="has no header"):
        head(public_data / "as_saved" / "crx_no_header_question_marks.data", ["class"])
    assert set(head(public_data / "as_saved" / "taiwan_two_header_rows.csv", ["Y"])["Y"]) == {"0", "1"}


def test_only_the_columns_that_are_read_show_the_order_of_day_and_month(saved):
    assert read(saved("id,day,exported\n1,03/04/2023,12/31/2023\n"), "id", "day")[0][1] == "03/04/2023"
    assert read(saved("id,day,exported\n1,13/04/2023,12/31/2023\n"), "id", "day")[0][1] == "2023-04-13"


def test_an_escaped_quote_never_garbles_a_cell_silently(saved):
    location = saved('id,size,note\n1,"5\\" disk",x\n2,small,"a \\"b\\" c"\n')
    first, second = read(location, "id", "size")
    assert "`escape: " in first[-1]
    assert second == ("2", "small", None)
    assert head(location, escape="\\")["size"] == ['5" disk', "small"]
    assert head(saved('id,path\n1,"C:\\"\n2,"a\\""b"""\n'))["path"] == ["C:\\", 'a\\"b"']


def test_a_totals_line_may_fill_the_cell_after_the_last_delimiter(saved):
    assert head(saved("id,x\n" + "1,7,\n" * 300 + "Total,8,EUR\n"), ["id"])["x"] == ["7"] * 300


def test_bzip2_of_any_level(saved):
    assert head(saved(bz2.compress(b"id\n1\n", 1))) == {"id": ["1"]}


@pytest.mark.parametrize("address", ["W1048576", "XFD1500"])
def test_a_nearly_empty_sheet_has_a_lower_limit(saved, address):
    stray = f'<row r="{address.lstrip("WXFD")}"><c r="{address}"><v>1</v></c></row>'
    with pytest.raises(DataError, match=f"reaches to {address}"):
        head(saved(workbook(stray, Data=[["id", "x"], [1, 2]]), "t.xlsx"))


def test_a_stray_cell_in_an_opendocument_sheet(saved):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    gap = '<table:table-cell table:number-columns-repeated="94"/>'
    row = '<table:table-row table:number-rows-repeated="{}">{}</table:table-row>'.format

    def spreadsheet(last):
        rows = row(1, cell("id") + cell("x")) + row(2, cell("a") + cell("b")) + row(1048572, gap) + last
        with zipfile.ZipFile(location := saved("", "t.ods"), "w") as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            archive.writestr("content.xml", f'<table:table table:name="Data">{rows}</table:table>')
        return location

    assert head(spreadsheet(""), ["id"]) == {"id": ["a", "a"], "x": ["b", "b"]}
    with pytest.raises(DataError, match="reaches to CQ1048576"):
        head(spreadsheet(row(1, gap + cell("stray"))))


def test_one_column_of_text_with_spaces_is_no_table_of_several(saved):
    assert head(saved("name\nAnn B Lee\nBo C Day\nCy D Fox\n"))["name"][0] == "Ann B Lee"
    assert head(saved("a b,c d e\n1 2,3 4 5\n1 2,3 4 5\n"))["a b"] == ["1 2"] * 2


def test_a_totals_line_may_be_shorter_than_the_records(saved):
    assert [row[-1] for row in read(saved("id,x,y\n1,2,3\n4,5,6\nTotal,7\n"), "id", "x")] == [
        None,
        None,
        TOTALS,
    ]


def test_a_stray_cell_in_a_binary_workbook(saved):
    def sheet(last_cell_type):
        def record(kind, position, size):
            length = [size] if size < 128 else [size % 128 + 128, size // 128]
            return bytes([kind, *length]) + struct.pack("<I", position).ljust(size, b"\0")

        records = (
            record(0, 0, 17) + record(6, 0, 300) + record(0, 1048575, 17) + record(last_cell_type, 94, 16)
        )
        with zipfile.ZipFile(location := saved("", "t.xlsb"), "w") as archive:
            archive.writestr("xl/worksheets/sheet1.bin", b"\x91\x01\x00" + records)
        return location

    number, blank = 5, 1
    with pytest.raises(DataError, match="reaches to CQ1048576"):
        head(sheet(number))
    with pytest.raises(DataError, match="cannot be read as a workbook"):  # it is measured, and then opened
        head(sheet(blank))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_a_duration_is_in_days_whatever_its_unit(tmp_path, unit):
    ages = pa.array([dt.timedelta(days=9000, hours=6), dt.timedelta(hours=-36), None], pa.duration(unit))
    pq.write_table(pa.table({"age": ages}), tmp_path / "t.parquet")
    assert head(tmp_path / "t.parquet") == {"age": [9000.25, -1.5, None]}
    assert to_numbers(ages)[0][:2].tolist() == [9000.25, -1.5]
