"""A matrix and its sample sheet, saved as people save them, give the clean result or a message."""

import csv
import gzip
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import manyfit

pytestmark = pytest.mark.filterwarnings("ignore:the matrix .* left out")


def study(random):
    """A sheet and a matrix, both with named indexes. Many rows of the matrix look like numbered samples."""
    samples, variables = random.integers(4, 9), random.integers(3, 7)
    ids = [
        [f"S{at}" for at in range(samples)],
        list(range(1, samples + 1)),
        list(range(samples)),
        list(range(101, 101 + samples)),
        [f"{at}-b" for at in range(samples)],
    ][random.integers(5)]
    ids = random.permutation(ids) if random.random() < 0.5 else np.array(ids)
    sheet = pd.DataFrame({"arm": np.resize(["a", "b"], samples)}, pd.Index(ids, name="sample"))
    rows = [random.permutation(samples) + random.choice([0, 1, 1, 101]) for _ in range(variables)]
    values = np.array(rows) + (0.5 * (np.arange(variables) % 2)[:, None] if random.random() < 0.4 else 0)
    names = (
        [f"g{at}" for at in range(variables)] if random.random() < 0.6 else random.permutation(9000)[:variables] + 99
    )
    return sheet, pd.DataFrame(values, pd.Index(names, name="gene"), random.permutation(ids))


def by_r(frame, sep, row_names, quote, decimal="."):
    """What `write.table` writes, or with a `sep` of `,` or `;` what `write.csv` and `write.csv2` do."""
    frame = frame.rename(columns=str).rename_axis(None)
    frame.index = frame.index.map(str)
    quoting = csv.QUOTE_NONNUMERIC if quote else csv.QUOTE_NONE
    text = frame.to_csv(sep=sep, index=row_names, index_label=sep in ",;" and "", quoting=quoting, lineterminator="\n")
    return text.replace(".", decimal)


def as_r(frame, random):
    sep, quote = random.choice([",", ";", "\t", " "]), random.random() < 0.6
    flat = frame.reset_index().set_axis(range(1, len(frame) + 1))
    frame, row_names = [(frame, True), (flat, True), (flat, False)][random.integers(3)]
    return by_r(frame, sep, row_names, quote, "," if sep == ";" else ".")


def pandas_frame(frame, random):
    return [frame, frame.rename_axis(None), frame.reset_index()][random.integers(3)]


def as_pandas_text(frame, random):
    frame = pandas_frame(frame, random)
    index = not isinstance(frame.index, pd.RangeIndex) or random.random() < 0.5
    return frame.to_csv(sep=random.choice([",", "\t", ";"]), index=index, lineterminator="\n")


def as_parquet(frame, random):
    return pandas_frame(frame, random).rename(columns=str).to_parquet()


def as_other_frame(frame, random):
    table = pa.Table.from_pandas(frame.reset_index().rename(columns=str), preserve_index=False)
    return [table, pl.from_arrow(table), pl.from_arrow(table).lazy()][random.integers(3)]


def annotated(frame, before, after=None):
    """Tab-separated text, with columns of annotations around the names."""
    flat = frame.reset_index()
    parts = [pd.DataFrame(before, flat.index), flat.iloc[:, :1], pd.DataFrame(after, flat.index), flat.iloc[:, 1:]]
    return pd.concat(parts, axis=1).to_csv(sep="\t", index=False, lineterminator="\n")


def as_bed(frame, random):
    starts = 100 * np.arange(len(frame))
    chromosomes = [f"chr{at}" for at in np.sort(random.integers(1, 4, len(frame)))]
    return annotated(frame, {"#chr": chromosomes, "start": starts, "end": starts + 1})


def as_traw(frame, random):
    after = {"(C)M": 0, "POS": np.arange(len(frame)) + 1, "COUNTED": "A", "ALT": np.resize(["C", "G"], len(frame))}
    return annotated(frame.rename_axis("SNP"), {"CHR": np.sort(random.integers(1, 4, len(frame)))}, after)


def as_feature_counts(frame, _):
    command = " ".join(f'"{name}"' for name in ["featureCounts", "-a", "genes.gtf", *frame.columns])
    after = {"Chr": "chr1;chr1", "Start": "1;50", "End": "20;90", "Strand": "+;+", "Length": np.arange(len(frame)) + 61}
    return f"# Program:featureCounts v2.0.6; Command:{command}\n" + annotated(frame.rename_axis("Geneid"), None, after)


def as_gct(frame, random):
    rows, samples = frame.shape
    header, body = annotated(frame.rename_axis("id"), None, {"Description": "na"}).split("\n", 1)
    if random.random() < 0.5:
        return f"#1.2\n{rows}\t{samples}\n{header}\n{body}"
    notes = ["\t".join([name, "na", *map(str, random.permutation(samples) + 1)]) + "\n" for name in ("dose", "batch")]
    return f"#1.3\n{rows}\t{samples}\t1\t2\n{header}\n{''.join(notes)}{body}"


def as_geo(frame, random):
    above = '!Series_summary\t"Mice, rats; and 5"" fish"\n' * random.choice([1, 150]) + "\n"
    above += "\t".join(["!Sample_geo_accession", *(f'"{name}"' for name in frame.columns[::-1])]) + "\n"
    table = by_r(frame.rename_axis("ID_REF").reset_index(), "\t", False, True)
    return f"{above}!series_matrix_table_begin\n{table}!series_matrix_table_end\n"


ANY_TABLE = [as_r, as_r, as_pandas_text, as_parquet, pandas_frame, as_other_frame]
ONLY_MATRICES = [as_bed, as_traw, as_feature_counts, as_gct, as_geo]


def saved(content, path, random):
    """A path to the content, with what editors and other systems add to text. A frame stays as it is."""
    if isinstance(content, str):
        if random.random() < 0.3 and not content.startswith("#1."):
            content = '# made on day 3, by "us\n' * random.choice([1, 120]) + content + "# the end, 2024\n! no more\n"
        content = content.replace("\n", random.choice(["\n", "\n", "\r\n"]))
        content = content.encode(random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
        content = gzip.compress(content) if random.random() < 0.1 else content
    if not isinstance(content, bytes):
        return content
    path.write_bytes(content)
    return path


def test_no_way_of_saving_is_misread(tmp_path):
    outcomes = Counter()
    for seed in range(int(os.environ.get("MANYFIT_SWEEP", 600))):
        random = np.random.default_rng(seed)
        sheet, matrix = study(random)
        write_sheet, write_matrix = random.choice(ANY_TABLE), random.choice(ANY_TABLE + ONLY_MATRICES)
        # R's `read.table` puts an X before names that are numbers, and then the samples cannot be found.
        is_broken = random.random() < 0.15
        contents = write_sheet(sheet, random), write_matrix(matrix.add_prefix("X") if is_broken else matrix, random)
        data, genes = (saved(content, tmp_path / name, random) for content, name in zip(contents, "sm", strict=True))
        has_text = matrix.index.dtype.kind != "i" and sheet.index.dtype.kind != "i"
        case = f"seed {seed}\n{contents[0]}\n{contents[1]}"
        try:
            wide = manyfit.fit(data, random.choice(["g ~ arm", "g ~ ."]), matrix={"g": genes}).wide
        except ValueError as error:
            outcomes["refused", is_broken] += 1
            # Without quotes, R's sheet of one column looks like a title above a header, or like cells with a space.
            if isinstance(contents[0], str) and contents[0].startswith("arm\n"):
                continue
            assert is_broken or not has_text, f"{error}\n{case}"
            assert "`X" in str(error) if is_broken else "`id`" in str(error) or "`names`" in str(error), (
                f"{error}\n{case}"
            )
            continue
        outcomes["read", is_broken] += 1
        wide = pa.table(wide).to_pandas() if not isinstance(wide, pd.DataFrame) else wide
        means = matrix[sheet.index].T.groupby(sheet.arm).mean()
        assert not is_broken, case
        assert list(wide.target) == list(map(str, matrix.index)) and set(wide.n) == {len(sheet)}, case
        assert_allclose(wide["arm[b vs a]"], means.loc["b"] - means.loc["a"], atol=1e-12, err_msg=case)
    assert outcomes["refused", False] < 0.1 * outcomes["read", False] and outcomes["refused", True], outcomes


SHEET = "sample,arm\nA1,a\nA2,a\nB1,b\nB2,b\n"


def fit(folder, matrix, sheet=SHEET, formula="g ~ arm", **options):
    for name, text in {"sheet": sheet, "matrix": matrix}.items():
        (folder / name).write_bytes(text.encode("latin-1"))
    return manyfit.fit(folder / "sheet", formula, matrix={"g": folder / "matrix"}, **options)


def targets(fit):
    return pa.table(fit.wide)["target"].to_pylist()


def with_values(header, *rows):
    return "".join([f"{header},A1,A2,B1,B2\n", *(f"{row},1,2,4,{at}\n" for at, row in enumerate(rows))])


@pytest.mark.parametrize(
    ("matrix", "names"),
    [
        (with_values("gene,about", "a,x", "b,café"), "a b"),
        (with_values("gene,about", "a,x", "a,x", "b,y"), "a a b"),
        (with_values("gene,probe", "a,p", "a,q", "b,r"), "p q r"),
        (with_values(",gene", "1,a", "2,a", "3,b"), "a a b"),
        (with_values(",entrez", "1,7157", "2,672"), "7157 672"),
        (with_values(",symbol", "7157,TP53", "672,BRCA1"), "7157 672"),
        (with_values("CHR,SNP,ALT", "1,rs1,A", "1,.,C", "1,.,A", "1,rs4,A"), "rs1 . . rs4"),
        (with_values("gene", "a", "#N/A"), "a #N/A"),
        (with_values("gene", "a", "b") + "!Sample_title,w,x,y,z\n", "a b"),
        (with_values("", "a", "b").replace("\n", ",\n"), "a b"),
        ("A1,A2,B1,B2,C1,gene\n1,2,3,4,5,a\n", "a"),
        (with_values("gene", "a").lower(), "a"),
        ("A1\tA2\tB1\tB2\na\t1\t2\t3\t5\n", "a"),
    ],
)
def test_the_names_of_the_variables(tmp_path, matrix, names):
    assert targets(fit(tmp_path, matrix)) == names.split()


def test_names_are_chosen(tmp_path):
    bed = with_values("#chr,start,end", "chr1,0,9", "chr1,50,70")
    assert targets(fit(tmp_path, bed, names="start")) == ["0", "50"]
    frame, other = pd.read_csv(tmp_path / "matrix"), np.arange(4.0)[None]
    two = {"g": frame, "h": frame.drop(columns="end").assign(id=["p", "q"]), "i": other}
    assert targets(manyfit.fit(tmp_path / "sheet", "g + h + i ~ 1", matrix=two, names="end")) == [
        "9",
        "70",
        "p",
        "q",
        "i[0]",
    ]
    for options, cause in [({}, "choose one with `names`"), ({"names": "stop"}, "no column `stop`")]:
        with pytest.raises(ValueError, match=cause):
            fit(tmp_path, bed, **options)
    with pytest.raises(ValueError, match="`names` needs"):
        manyfit.fit(tmp_path / "sheet", "i ~ 1", matrix={"i": other}, names="end")


@pytest.mark.parametrize(
    ("matrix", "sheet", "cause"),
    [
        (
            "Geneid,Chr,Start,x/A1.bam,x/A2.bam,x/B1.bam,x/B2.bam\ng,1,2,3,4,5,6\n",
            SHEET,
            ": `x/A1.bam`, `x/A2.bam`, `x/B1",
        ),
        (with_values("gene", "a"), SHEET.replace("B2", "B3"), "sample `B3`, and lacks 1 of the 4.*`B2`"),
        ("A1,A2,B1,B2\n1,2,3,4\n", SHEET, "none names its variables"),
        (with_values("gene", "a"), SHEET.removeprefix("sample,arm\n"), "lack a header"),
        ("gene,1,2,3,4\na,1,2,3,5\n", ",arm,run\n1,c,2\n2,a,1\n3,b,4\n4,b,3\n", "`id` chooses"),
        ("gene,1,2,3,4\na,1,2,3,5\n", ",sample\n1,2\n2,3\n3,4\n4,5\n", "`id` chooses"),
        (with_values("gene", "a") + "# a note\n" + "b,1,2,3,4\n", SHEET, "line 3"),
    ],
)
def test_what_cannot_be_matched_is_refused(tmp_path, matrix, sheet, cause):
    with pytest.raises(ValueError, match=cause):
        fit(tmp_path, matrix, sheet, "g ~ 1")


def test_comments_and_annotations_longer_than_a_chunk(tmp_path):
    comments = f"!Sample_data\t{'x' * 400_000}\n" * 8
    rows = [f"chr1,g{at}" for at in range(3000)]
    assert targets(fit(tmp_path, comments + with_values("chr,id", *rows) + comments)) == [row[5:] for row in rows]


def test_rows_of_other_tables_may_start_with_a_hash(tmp_path):
    (tmp_path / "tags").write_text("#tag,y\n#a,1\n#b,2\n#a,5\n# the end\n")
    assert manyfit.fit(tmp_path / "tags", "y ~ 1", "#tag").wide["Intercept"].to_pylist() == [3, 2]


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_the_sheet_or_the_matrix_may_be_a_pipe(tmp_path):
    sheet, matrix = "arm,sample\na,A1\na,A2\nb,B1\nb,B2\n", with_values("gene", "p")
    fit(tmp_path, matrix, sheet)
    for piped, paths in [(sheet, ["-", "--matrix=g=matrix"]), (matrix, ["sheet", "--matrix=g=/dev/stdin"])]:
        command = [sys.executable, "-m", "manyfit", "fit", paths[0], "g ~ arm", paths[1], "--table=wide"]
        out = subprocess.run(command, input=piped, cwd=tmp_path, text=True, capture_output=True, check=True).stdout
        assert_allclose([float(cell) for cell in out.splitlines()[1].split(",")[1:3]], [1.5, 0.5])


def test_one_transform_keeps_the_names_also_when_saved(tmp_path):
    matrix, sheet = with_values("gene", "p", "q"), "arm,sample\na,A1\na,A2\nb,B1\nb,B2\n"
    assert targets(fit(tmp_path, matrix, formula="sqrt(g) + g ~ arm")) == ["sqrt(p)", "sqrt(q)", "p", "q"]
    model = fit(tmp_path, matrix, sheet, "log2(g + 1) ~ .")
    model.save(tmp_path / "model")
    again, new = manyfit.load(tmp_path / "model"), pa.table({"arm": ["a"], "p": [3.0]})
    assert targets(model) == targets(again) == ["p", "q"]
    assert again.predict(new)["residual"][0].as_py() == pytest.approx(2 - np.log2(6) / 2)
