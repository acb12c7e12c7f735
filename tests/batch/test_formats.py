import csv
import json
from datetime import datetime
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.features.batch.formats import excel, read_table, writer_for
from app.features.batch.formats.answered import Answered
from app.features.batch.table import BatchError, ReadOptions, column_index, text_of

CLEAN = 'id,Review Text\n007,"Good, très bon"\n008,"Two\nlines; ""quoted"""\n'
LONG = CLEAN + "8,plain\n" * 20_000
ROWS = [["007", "Good, très bon"], ["008", 'Two\nlines; "quoted"']]


def read(content, name="in.csv", wanted="Review Text", **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    table = read_table(Path(name), ReadOptions([wanted], **options))
    column_index(table.columns, wanted)
    return table


def texts(table):
    return [[text_of(cell) for cell in row.cells] for row in table.rows()]


def write(table, name, response="yes"):
    rows = (Answered(row, response, None) for row in table.rows())
    writer_for(Path(name))(Path(name), [*table.columns, "response", "error"], rows)
    return Path(name)


def delimited_by(delimiter):
    return CLEAN.replace(',"', f'{delimiter}"').replace("id,", f"id{delimiter}")


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(codec) for codec in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        *map(delimited_by, [";", "\t", "|", ", "]),
        "sep=;\n" + delimited_by(";"),
        CLEAN.replace('"\n', '"\r\n').replace("Text\n", "Text\r\n"),
        CLEAN.replace('"\n', '" \n'),
        CLEAN.replace('"\n', '",,\n'),
        "\n" + CLEAN.replace("\n008", "\n\n,\n008") + "\n\n",
        "Reviews, 2026\n\n" + CLEAN,
        "Review Text,\n" + CLEAN,
        CLEAN.replace("Review Text", " REVIEW  text"),
        CLEAN.rstrip(),
    ],
    ids=range(18),
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(saved):
    table = read(saved)
    assert (len(table.columns), texts(table)) == (2, ROWS)
    assert not any(row.problem for row in table.rows())


def test_one_column_needs_no_quotes_and_nor_does_tsv():
    assert texts(read("Review Text\ngood, cheap; fast\n")) == [["good, cheap; fast"]]
    assert texts(read('id\tReview Text\n1\t"Wow" I said\n2\t"open\n', "in.tsv")) == [
        *(["1", '"Wow" I said'], ["2", '"open'])
    ]


def test_a_bad_row_keeps_its_cells_and_spoils_no_other():
    table = read('id,Review Text\n1,good, cheap\n2,"Wow" I said\n3,fine\n')
    assert texts(table) == [["1", "good", " cheap"], ["2", '"Wow" I said', ""], ["3", "fine", ""]]
    assert [bool(row.problem) for row in table.rows()] == [True, True, False]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "Title\nid;Text\n1;a\n", "the columns are 'id', 'Text'"),
        ("in.csv", "review text,REVIEW TEXT\na,b\n", "2 columns are named"),
        ("in.csv", 'id,Review Text\n1,"open\n2,b\n', "line 2 opens a quote"),
        ("in.csv", LONG.encode() + "9,été\n".encode("cp1252"), "line 20005 is not UTF-8"),
        ("in.csv", "id,Review Text\n", "has no rows"),
        ("in.csv", "", "is it empty"),
        ("in.xlsx", CLEAN, "cannot be read as a workbook"),
        ("in.xls", CLEAN, "save it as one of"),
        ("in.jsonl", '[{"Review Text": "a"}]', "one JSON document"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(name, content, cause):
    with pytest.raises(BatchError, match=cause):
        read(content, name)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Świetna jakość", "cp1250"),
        ("とても良い", "shift_jis"),
        ("Прекрасно", "cp1251"),
        ("Πολύ καλό", "cp1253"),
        ("非常好的产品", "gbk"),
        ("très bon", "cp1252"),
    ],
)
@pytest.mark.parametrize("rows_before", [0, 20_000])
def test_an_encoding_is_never_assumed_in_silence(text, encoding, rows_before):
    saved, said = ("Review Text\n" + "plain\n" * rows_before + f"{text}\n").encode(encoding), []
    try:
        read(saved, notify=said.append)
    except BatchError as error:
        said.append(str(error))
    assert "--encoding" in said[0]
    assert texts(read(saved, encoding=encoding, notify=pytest.fail))[-1] == [text]


@given(st.text("abc ,é€😀日本語Привет½±{}#$%", min_size=1).filter(str.strip), st.integers(1, 3))
def test_utf_8_is_never_misread(text, power):
    rows = 20**power
    table = read("Review Text\n" + f'"{text}"\n' * rows, notify=pytest.fail)
    assert next(table.rows()).cells == [text]


def test_a_workbook_keeps_its_numbers_dates_and_formats():
    book = openpyxl.Workbook()
    book.active.append(["Notes on the other sheet"])
    sheet = book.create_sheet("Data")
    for row in (["A title"], [], ["zip", "day", "Review Text"], [501, datetime(2026, 1, 2), "a"]):
        sheet.append(row)
    sheet["A4"].number_format, sheet["B4"].number_format = "00000", "dd/mm/yyyy"
    book.save("in.xlsx")
    table = read(None, "in.xlsx")
    assert texts(table) == [["00501", "2026-01-02", "a"]]
    zip_code, day, *_ = openpyxl.load_workbook(write(table, "out.xlsx")).active[2]
    assert (zip_code.value, zip_code.number_format) == (501, "00000")
    assert (day.value, day.number_format) == (datetime(2026, 1, 2), "dd/mm/yyyy")

    book.copy_worksheet(sheet)
    book.save("in.xlsx")
    with pytest.raises(BatchError, match="--sheet"):
        read(None, "in.xlsx")
    assert read(None, "in.xlsx", sheet="data").length == 1


def test_json_lines_are_written_as_they_were_read():
    lines = ['{"Review Text": "a\u2028b", "n": 1.10, "deep": {"x": null}}', "", "broken", "{}"]
    written = write(read("\r\n".join(lines), "in.jsonl"), "out.jsonl").read_text().split("\n")
    assert written[0] == lines[0][:-1] + ', "response": "yes", "error": null}'
    assert json.loads(written[1])["unreadable_line"] == "broken"
    assert json.loads(written[2]) == {"response": "yes", "error": None}


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".jsonl"])
def test_every_output_format_keeps_the_cells(suffix):
    write(read(CLEAN + "=1+1,bell\a\n"), f"out{suffix}")
    expected = [[*row, "yes", ""] for row in [*ROWS, ["=1+1", "bell\a"]]]
    assert texts(read(None, f"out{suffix}")) == expected


@pytest.mark.parametrize("answer", ["=SUM(A1)", "+A1", "-2+A1", "@x", " =1", "-1.5"])
def test_an_answer_never_becomes_a_formula(answer):
    with write(read(CLEAN), "out.csv", answer).open() as file:
        assert next(csv.DictReader(file))["response"] == (
            answer if answer == "-1.5" else f"'{answer}"
        )
    cell = openpyxl.load_workbook(write(read(CLEAN), "out.xlsx", answer)).active["C2"]
    assert (cell.value, cell.data_type) == (answer, "s")


def test_a_row_of_data_is_never_taken_for_the_header():
    with pytest.raises(BatchError, match="the columns are 'id', 'kind'"):
        read("id,kind\n1,ask\n2,review\n3,ask\n", wanted="review")
    with pytest.raises(BatchError, match="the columns are 'title', 'text'"):
        read(",title,text\n0,a,b\n1,c,d\n")
    assert read("Text\nfine\nText, call or write\ngood\n", wanted="Text").length == 3
    assert read("Question,Comment\nid,Comment,stars\n1,a,5\n", wanted="Comment").length == 1


def test_quotes_in_tsv_swallow_no_rows_and_an_empty_value_is_a_row():
    assert read('id\tReview Text\n1\t"Great\n2\tfine\n3\tis 24"\n', "in.tsv").length == 3
    assert texts(read('Review Text\n"Great" value\n', "in.tsv")) == [['"Great" value']]
    assert texts(read('Review Text\na\n""\n\nb\n')) == [["a"], [""], ["b"]]


def test_windows_1252_that_looks_like_utf_8_in_places():
    text = "«\xa0qualité\xa0» “café…”"
    assert texts(read(f"Review Text\n{text}\n".encode("cp1252"))) == [[text]]


def test_a_formula_with_no_saved_value_is_kept_as_text():
    book = openpyxl.Workbook()
    for row in (["Review Text", "zip"], ["=B2", 5011234]):
        book.active.append(row)
    book.active["B2"].number_format = "00000\\-0000"
    book.save("in.xlsx")
    assert texts(read(None, "in.xlsx")) == [["=B2", "00501-1234"]]


def test_a_sheets_empty_margin_is_no_key():
    book = openpyxl.Workbook()
    for row in ([None, "Review Text"], [None, "a"]):
        book.active.append(row)
    book.save("in.xlsx")
    written = json.loads(write(read(None, "in.xlsx"), "out.jsonl").read_text())
    assert written == {"Review Text": "a", "response": "yes", "error": None}


QUESTIONS = ["Why is the sky blue?", "If so, why not, then?", "Who; or what?"]


@pytest.mark.parametrize(
    ("saved", "wanted", "options", "rows"),
    [
        ("\n".join(QUESTIONS), "1", {}, [[each] for each in QUESTIONS]),
        ("\ufeffa\r\n\r\nb\r\n", "1", {}, [["a"], ["b"]]),
        ('"Hello, you"\n"Two\nlines"\n', "1", {}, [["Hello, you"], ["Two\nlines"]]),
        ("Hello, you\n", "1", {"delimiter": "none"}, [["Hello, you"]]),
        *((CLEAN.partition("\n")[2], column, {}, ROWS) for column in "12"),
        *((delimited_by(each).partition("\n")[2], "2", {}, ROWS) for each in (";", "\t", "|")),
        ("7;a, b, c\n8;d\n", "2", {}, [["7", "a, b, c"], ["8", "d"]]),
        ("sep=;\n7;a\n8;b\n", "2", {}, [["7", "a"], ["8", "b"]]),
    ],
)
def test_a_table_with_no_header(saved, wanted, options, rows):
    assert texts(read(saved, wanted=wanted, has_header=False, **options)) == rows


@pytest.mark.parametrize("saved", ["Hello, you\nWell, no\n", "Is 1,000 a lot?\nWhy?\n"])
def test_with_no_header_a_comma_that_could_be_either_is_not_guessed_at(saved):
    with pytest.raises(BatchError, match="--delimiter ',' or --delimiter none"):
        read(saved, wanted="1", has_header=False)


def test_asking_for_a_column_by_number_names_the_option():
    with pytest.raises(BatchError, match="--no-header"):
        read("\n".join(QUESTIONS), wanted="1")


def test_a_workbook_with_no_header_whose_whole_numbers_are_stored_with_a_point():
    book = openpyxl.Workbook()
    book.active.append([1987, 2.5])
    book.active["A1"].value, book.active["A1"].data_type = "1987.0", "n"
    book.save("in.xlsx")
    assert b"<v>1987.0</v>" in ZipFile("in.xlsx").read("xl/worksheets/sheet1.xml")
    table = read(None, "in.xlsx", wanted="2", has_header=False)
    assert write(table, "out.csv").read_text() == "1,2,response,error\n1987,2.5,yes,\n"


def test_a_cell_that_a_workbook_would_cut_is_refused():
    table = read('Review Text\r\n"' + "A line of a long letter.\r\n" * 1100 + '"\r\n')
    with pytest.raises(BatchError, match="row 1 has a cell too long"):
        excel.check_fits(table)


def test_a_space_after_a_cell_costs_none_inside_it():
    table = read('id,Review Text\n"1" ,"Say ""hi"" , then go" \n')
    assert texts(table) == [["1", 'Say "hi" , then go']]


def test_a_stray_quote_in_a_cell_of_two_lines_makes_no_row_of_the_second():
    with pytest.raises(BatchError, match="line 2 opens a quote"):
        read('id,Review Text\n1,"He said "wow" and\nleft, smiling"\n2,fine\n')
    table = read('id,Review Text\n1,"A 5" disk"\n2,fine\n')
    assert [bool(row.problem) for row in table.rows()] == [True, False]
