//! Files as people save them.

use std::{io::Write, sync::Arc};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, TimeUnit};
use manyfit::{Options, Table};
use parquet::{arrow::ArrowWriter, basic::Compression, file::properties::WriterProperties};

use crate::common::{assert_close, fails, floats, folder, manyfit, numbers, succeeds, table, texts, words};

const CLEAN: &str = "shop,day,x,y\nZürich,2024-03-13,0.5,1001\nZürich,2024-03-14,1.5,1003\nZürich,2024-03-16,2.25,1002\nZürich,2024-04-02,3.5,1006\nZürich,2024-04-03,4,NA\nZürich,2024-04-05,6,1004\n";
const FIT: [&str; 4] = ["fit", "data", "y ~ x + day", "--by=shop"];

fn result(content: &[u8], more: &[&str]) -> String {
    succeeds(&mut manyfit(folder(&[("data", content)]).path(), &[&FIT[..], more].concat()))
}

fn with_dates(spell: impl Fn(&str, &str) -> String) -> String {
    let dates = ["03-13", "03-14", "03-16", "04-02", "04-03", "04-05"];
    dates
        .iter()
        .fold(CLEAN.to_owned(), |text, date| text.replace(&format!("2024-{date}"), &spell(&date[..2], &date[3..])))
}

#[test]
fn each_way_of_saving_gives_the_clean_result() {
    let month = |number: &str| if number == "03" { "Mar" } else { "Apr" };
    let texts = [
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', "|"),
        CLEAN.replace(',', ";").replace('.', ","),
        CLEAN.replace(',', ";").replace('.', ",").replace(";100", ";1.00"),
        CLEAN
            .replace(",100", ",\"1,00")
            .replace("001\n", "001\"\n")
            .replace("003\n", "003\"\n")
            .replace("002\n", "002\"\n")
            .replace("006\n", "006\"\n")
            .replace("004\n", "004\"\n"),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\r"),
        CLEAN.trim_end().to_owned(),
        format!("Sales by shop, x and y,,\n\nsep=,\n{CLEAN}"),
        CLEAN.replace('\n', "\n,,,\n\n"),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace(',', " , "),
        CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\""))).collect(),
        CLEAN.replace("x,y", "X, Y"),
        with_dates(|month, day| format!("{day}/{month}/2024")),
        with_dates(|month, day| format!("{month}/{day}/24")),
        with_dates(|month, day| format!("{day}.{month}.2024 00:00")),
        with_dates(|number, day| format!("{day}-{}-2024", month(number))),
        with_dates(|number, day| format!("\"{} {day}, 2024\"", month(number))),
        with_dates(|month, day| format!("2024-{month}-{day}T02:00:00.000+02:00")),
        with_dates(|month, day| format!("2024-{month}-{day}T00:00:00Z")),
    ];
    let missing = ["", "NaN", "#N/A", "null", ".", " NA "].map(|mark| CLEAN.replace("NA", mark));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(CLEAN.as_bytes()).unwrap();
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let packed = [gzip.finish().unwrap(), zstd::encode_all(CLEAN.as_bytes(), 0).unwrap(), utf16];
    let clean = result(CLEAN.as_bytes(), &[]);
    for content in texts.into_iter().chain(missing).map(String::into_bytes).chain(packed) {
        assert_eq!(result(&content, &[]), clean, "{}", String::from_utf8_lossy(&content));
    }
    let folder = folder(&[("data", CLEAN.as_bytes())]);
    assert_eq!(
        succeeds(
            manyfit(folder.path(), &["fit", "-", FIT[2], FIT[3]])
                .stdin(std::fs::File::open(folder.path().join("data")).unwrap())
        ),
        clean
    );
}

#[test]
fn an_ambiguous_file_names_the_option_that_settles_it() {
    let latin: Vec<u8> = CLEAN.chars().map(|c| c as u8).collect();
    let whole = CLEAN.replace(".5", "").replace(".25", "");
    let early = CLEAN.replace("-1", "-0");
    let cases = [
        (latin, CLEAN, ["line 2", "--encoding"], "--encoding=windows-1252"),
        (
            whole.replace(',', ";").replace(";100", ";1,00").into_bytes(),
            &whole,
            ["`1,001`", "--decimal"],
            "--decimal=point",
        ),
        (
            whole.replace(',', ";").replace(";100", ";1.00").into_bytes(),
            &whole,
            ["`1.001`", "--decimal"],
            "--decimal=comma",
        ),
        (
            with_dates(|month, day| format!("0{}/{month}/2024", &day[1..])).into_bytes(),
            &early,
            ["`04/03/2024`", "--dates"],
            "--dates=dmy",
        ),
    ];
    for (content, meaning, words, option) in cases {
        fails(&mut manyfit(folder(&[("data", &content)]).path(), &FIT), 2, &words);
        assert_eq!(result(&content, &[option]), result(meaning.as_bytes(), &[]));
    }
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    // Enough quoted line ends that the fault lies several chunks in.
    let long = format!("shop,day,x,y\n{}a,1,oops,1\n", "\"two\r\nlines\",1,2.5,3\r\n".repeat(150_000));
    let cases: [(&[u8], &[&str]); 12] = [
        (b"", &["data", "empty"]),
        (b"shop,day,x,y\n", &["no rows"]),
        (b"shop,day,x,y\na,1,2,3\na,2", &["line 3", "2 of the header's 4", "cut off"]),
        (b"shop,day,x,y\na,1,2,3\na,b,1,2,3\n", &["line 3", "5 cells, and the header 4"]),
        (b"shop,day,x,y\na,1,2,3\n\"a,2,3,4\n", &["line 3", "never closed"]),
        (b"shop,day,x,y\n\na,1,2,3\na,1,1.2.3,3\n", &["data", "line 4", "`x`", "`1.2.3`", "C(x)"]),
        (b"shop,day,x,y\na,1,12%,3\n", &["line 2", "`12%`"]),
        (b"shop,day,x,y,x\na,1,2,3,4\n", &["columns 3 and 5"]),
        (b"PK\x03\x04 and so on", &["workbook"]),
        (b"PAR1\x15\x04 and no footer", &["data", "Parquet", "cut off"]),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03+\xce", &["data", "cannot read"]),
        (long.as_bytes(), &["line 300002", "`oops`"]),
    ];
    for (content, words) in cases {
        fails(&mut manyfit(folder(&[("data", content)]).path(), &FIT), 2, words);
    }
    fails(&mut manyfit(folder(&[]).path(), &FIT), 2, &["data", "cannot read"]);
}

#[test]
fn keys_stay_as_typed_and_sort_by_value_if_all_have_one() {
    let listed = |keys: &[&str]| {
        let folder = folder(&[(
            "data",
            ("g,y\n".to_owned() + &keys.iter().map(|key| format!("{key},1\n")).collect::<String>()).as_bytes(),
        )]);
        let model = manyfit::fit(folder.path().join("data").as_path(), "y ~ 1", &Options::by(["g"])).unwrap();
        texts(&model.table(Table::Wide).unwrap(), "g")
    };
    assert_eq!(
        listed(&["10", "007", "", "9", "NA", "7", "-1.5", "9007199254740993", "9007199254740992"]),
        ["-1.5", "007", "7", "9", "10", "9007199254740992", "9007199254740993", "", "NA"]
    );
    assert_eq!(listed(&["13/01/2024", "02/02/2024", "01/03/2023"]), ["01/03/2023", "13/01/2024", "02/02/2024"]);
    assert_eq!(listed(&["10", "b", "", "9", "a\"b", " a"]), ["", " a", "10", "9", "a\"b", "b"]);
}

#[test]
fn a_folder_or_glob_is_one_table_with_its_partitions_as_columns() {
    let folder = folder(&[
        ("all/shop=S%C3%A3o/day=1/part.csv", b"x,y\n0,1\n1,3\n"),
        ("all/shop=S%C3%A3o/day=2/part.csv", b"y;x\n2;2\n6;3\n"),
        ("all/_SUCCESS", b""),
        ("all/.part.csv.crc", b"\0"),
        ("one.csv", "shop,day,x,y\nSão,1,0,1\nSão,1,1,3\nSão,2,2,2\nSão,2,3,6\n".as_bytes()),
    ]);
    let [one, all, glob] = ["one.csv", "all", "all/*/*/*.csv"]
        .map(|path| succeeds(&mut manyfit(folder.path(), &["fit", path, FIT[2], FIT[3]])));
    assert_eq!([&all, &glob], [&one; 2]);
    fails(
        &mut manyfit(folder.path(), &["fit", "all", FIT[2], "-o", "all/shop=S%C3%A3o/day=2/part.csv"]),
        2,
        &["is the input"],
    );
}

fn parquet(data: &RecordBatch, compression: Compression) -> Vec<u8> {
    let properties =
        WriterProperties::builder().set_compression(compression).set_max_row_group_row_count(Some(4)).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), data.schema(), Some(properties)).unwrap();
    writer.write(data).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn every_flat_parquet_type_and_codec_is_a_key_and_a_term() {
    use DataType::*;
    let base: ArrayRef =
        Arc::new(arrow_array::Int32Array::from(vec![Some(10), Some(9), None, Some(10), Some(9), Some(0)]));
    let nested = Arc::new(arrow_array::ListArray::from_iter_primitive::<arrow_array::types::Int32Type, _, _>(vec![
        Some(
            [Some(1)]
        );
        6
    ]));
    let dictionary = Dictionary(Int8.into(), Utf8.into());
    let types = [
        Int8,
        UInt16,
        Int64,
        UInt64,
        Float16,
        Float32,
        Decimal128(9, 2),
        Decimal256(50, 3),
        Date32,
        Timestamp(TimeUnit::Nanosecond, Some("Asia/Tokyo".into())),
        Utf8,
        Utf8View,
        dictionary,
    ];
    let codecs = [
        Compression::SNAPPY,
        Compression::LZ4_RAW,
        Compression::GZIP(Default::default()),
        Compression::BROTLI(Default::default()),
        Compression::ZSTD(Default::default()),
    ];
    for (data_type, codec) in types.into_iter().zip(codecs.into_iter().cycle()) {
        let is_text = data_type.is_string() || matches!(data_type, Dictionary(..));
        let column = arrow_cast::cast(
            &arrow_cast::cast(
                &base,
                if is_text {
                    &Utf8
                } else if data_type == Date32 {
                    &Int32
                } else {
                    &Int64
                },
            )
            .unwrap(),
            &data_type,
        )
        .unwrap();
        let data = table([
            ("nested", Arc::clone(&nested) as _),
            ("k", column),
            ("y", numbers([21.0, 19.0, 5.0, 21.0, 19.0, 1.0])),
        ]);
        let folder = folder(&[("data", &parquet(&data, codec))]);
        let fit = |formula, options| manyfit::fit(folder.path().join("data").as_path(), formula, &options).unwrap();
        let means = floats(&fit("y ~ 1", Options::by(["k"])).table(Table::Wide).unwrap(), "Intercept");
        assert_close(&means, &if is_text { [1.0, 21.0, 19.0, 5.0] } else { [1.0, 19.0, 21.0, 5.0] });
        assert_close(
            &floats(&fit("y ~ k", Options::default()).table(Table::Rows).unwrap(), "fitted"),
            &[21.0, 19.0, f64::NAN, 21.0, 19.0, 1.0],
        );
        fails(&mut manyfit(folder.path(), &["fit", "data", "y ~ 1", "--by=nested"]), 2, &["`nested`", "flat"]);
    }
}

#[test]
fn no_damaged_byte_of_a_parquet_file_panics() {
    let whole = parquet(
        &table([("g", words(["a", "b", "a", "b", "a"])), ("y", numbers([1.0, 2.0, 3.0, 4.0, 6.0]))]),
        Compression::SNAPPY,
    );
    for at in (0..whole.len()).step_by(3) {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x55;
        let folder = folder(&[("data", &damaged)]);
        let outcome = manyfit::fit(folder.path().join("data").as_path(), "y ~ 1", &Options::by(["g"]))
            .and_then(|model| model.table(Table::Wide));
        assert!(matches!(outcome, Ok(_) | Err(manyfit::Error::Input(_))));
    }
}

#[test]
fn a_last_row_that_holds_the_sums_is_left_out_with_a_note() {
    let fit = |text: &str| {
        let folder = folder(&[("data", text.as_bytes())]);
        let model = manyfit::fit(folder.path().join("data").as_path(), "y ~ x", &Options::default()).unwrap();
        (floats(&model.table(Table::Wide).unwrap(), "n")[0], model.summary().unwrap().notes.clone())
    };
    let above = "item,x,y\na,1,0.26\nb,2,0.26\nc,4,1.26\n";
    for last in ["Total,7,1.78\n", "\"Grand total:\",7,1.8\r\n,,\n\n", "TOTAL,,1.78", ",Total,1.78\n"] {
        let (rows, notes) = fit(&format!("{above}{last}"));
        assert!(rows == 3.0 && notes.len() == 1 && notes[0].contains("line 5"), "{last}: {rows}, {notes:?}");
    }
    assert_eq!(fit("item;x;y\na;1;0,25\nb;2;0,5\nc;4;1,25\nSumme;7;2,00\n").0, 3.0);
    // An oil company, a row that only happens to hold the sums, and one that is not the last.
    for (rest, rows) in [("Total,3,0.9\n", 4.0), ("d,7,1.78\n", 4.0), ("Total,7,1.78\nd,1,1\n", 5.0)] {
        assert_eq!(fit(&format!("{above}{rest}")), (rows, Vec::new()), "{rest}");
    }
    // Every chunk of this file ends in a row named Total, and only the very last holds the sums.
    let long =
        format!("item,x,y\n{}Total,300000,450000\n", "Total,1,1\nTotal,2,2\n".repeat(100_000).replace("2,2", "2,3.5"));
    assert_eq!(fit(&long).0, 200_000.0);
}

#[test]
fn row_names_that_the_header_leaves_out_are_no_column() {
    let fit =
        |text: &str| manyfit(folder(&[("data", text.as_bytes())]).path(), &["fit", "data", "y ~ ."]).output().unwrap();
    let clean = fit("x,y\n0.5,1\n1.5,3\n2,2\n").stdout;
    let written = "\"x\" \"y\"\n\"1\" 0.5 1\n\"2\" 1.5 3\n\"3\" 2 2\n";
    for text in [written.to_owned(), written.replace(' ', ","), written.replace(' ', "\t").replace('"', "")] {
        assert_eq!(fit(&text).stdout, clean, "{text}");
    }
    assert_eq!(fit("x,y\n0,5,1\n1,5,3\n2,5,2\n").status.code(), Some(2), "these are decimal commas");
}

#[test]
fn a_table_with_a_log_is_refused_by_whichever_path_it_is_asked_for() {
    let logs = [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ];
    for (log, format) in logs {
        let folder = folder(&[(&format!("t/{log}"), b"{}"), ("t/data/day=1/part.csv", CLEAN.as_bytes())]);
        for path in [".", "t", "t/data/day=1", "t/data/*/*.csv"] {
            fails(&mut manyfit(folder.path(), &["fit", path, "y ~ x"]), 2, &[format, "Arrow"]);
        }
        succeeds(&mut manyfit(folder.path(), &["fit", "t/data/day=1/part.csv", "y ~ x"]));
    }
}

#[test]
#[cfg(unix)]
fn a_file_that_links_lead_to_counts_once() {
    let folder = folder(&[("t/month=5/part.csv", CLEAN.as_bytes())]);
    for (link, target) in [("t/latest", "month=5"), ("t/month=5/up", ".."), ("t/a.csv", "month=5/part.csv")] {
        std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
    }
    let wide = manyfit::fit(folder.path().join("t").as_path(), "y ~ x", &Options::by(["month"]))
        .unwrap()
        .table(Table::Wide)
        .unwrap();
    assert_eq!((texts(&wide, "month"), floats(&wide, "n")), (vec!["5".to_owned()], vec![5.0]));
}

#[test]
fn folders_are_typed_together_and_those_above_the_input_are_used_only_by_name() {
    let rows = b"x,y\n0,1\n1,3\n2,2\n";
    let folder =
        folder(&[("run=3/a/n=1/g=1/p.csv", rows), ("run=3/a/n=2/g=1/p.csv", rows), ("run=3/a/n=4/g=3A/p.csv", rows)]);
    let terms = |path: &str, formula: &str| {
        let model = manyfit::fit(folder.path().join(path).as_path(), formula, &Options::default()).unwrap();
        texts(&model.table(Table::Coefficients).unwrap(), "term")
    };
    for path in ["run=3/a", "run=3/a/*/*/*.csv"] {
        assert_eq!(terms(path, "y ~ ."), ["Intercept", "x", "n", "g[3A vs 1]"]);
    }
    assert_eq!(terms("run=3/a", "y ~ run"), ["Intercept", "run"]);
    assert_eq!(terms("run=*", "y ~ . - n - g"), ["Intercept", "x", "run"]);
}

#[test]
fn two_digit_years_on_both_sides_of_the_turn_are_refused_across_files() {
    let folder =
        folder(&[("t/a.csv", b"day,y\n1/31/67,1\n1/31/68,3\n"), ("t/b.csv", b"day,y\n1/31/72,2\n1/31/73,5\n")]);
    fails(&mut manyfit(folder.path(), &["fit", "t", "y ~ day"]), 2, &["`day`", "`1/31/67`", "`1/31/72`"]);
    fails(&mut manyfit(folder.path(), &["fit", "t", "y ~ 1", "--order=day", "--window=2"]), 2, &["`day`", "centuries"]);
    succeeds(&mut manyfit(folder.path(), &["fit", "t/b.csv", "y ~ day"]));
}
