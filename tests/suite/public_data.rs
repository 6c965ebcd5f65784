//! Checks on public tables, which are not part of the repository. `MANYFIT_DATA` names a folder
//! with `real/`, and with Apache's Parquet test files in `formats/parquet/`.

use std::path::PathBuf;

use manyfit::{Device, Options, Table};

use crate::common::{floats, texts};

fn data(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MANYFIT_DATA").expect("MANYFIT_DATA is not set")).join(path)
}

#[test]
#[ignore = "needs a GPU and public data"]
fn real_tables_stay_on_the_gpu() {
    let prices: String = (1..=11).map(|brand| format!("log(price{brand}) + ")).collect();
    let models = [
        ("gapminder.csv", "country", "lifeExp ~ year"),
        ("grunfeld_greene.csv", "firm", "invest ~ value + capital"),
        ("sleepstudy.csv", "Subject", "Reaction ~ Days"),
        ("produc.csv", "state", "log(gsp) ~ log(pcap) + log(pc) + log(emp) + unemp"),
        ("empluk.csv", "firm", "log(emp) ~ log(wage) + log(capital)"),
        ("petersen.csv", "firm", "y ~ x"),
        ("penguins.csv", "species", "body_mass_g ~ flipper_length_mm"),
        ("airquality.csv", "Month", "Ozone + Solar.R ~ Wind + Temp"),
        ("cheese.csv", "RETAILER", "log(VOLUME) ~ log(PRICE) + DISP"),
        ("orange_juice.parquet", "store,brand", &format!("logmove ~ {prices} deal + feat")),
        ("batting.parquet", "playerID", "H ~ AB"),
    ];
    for (file, by, formula) in models {
        // The GPU allows for more error than the CPU, so what stays on it stays on the CPU's first step too.
        let options = Options { device: Device::Gpu, check: true, ..Options::by(by.split(',')) };
        let model = manyfit::fit(data("real").join(file).as_path(), formula, &options).unwrap();
        let fits = model.table(Table::Models).unwrap();
        let routes: Vec<String> = texts(&fits, "route")
            .into_iter()
            .zip(texts(&fits, "status"))
            .filter(|(_, status)| status == "ok")
            .map(|(route, _)| route)
            .collect();
        let stayed = routes.iter().filter(|route| *route == "gpu").count();
        println!("{file}: {stayed} of {} on the first step", routes.len());
        assert!(
            100 * stayed >= 99 * routes.len() && stayed > 0 && model.summary().unwrap().check.unwrap().passed(),
            "{file}"
        );
    }
}

#[test]
#[ignore = "needs public data"]
fn spark_times_beyond_the_range_of_nanoseconds_do_not_wrap() {
    let model =
        manyfit::fit(data("formats/parquet/int96_from_spark.parquet").as_path(), "a ~ 1", &Options::by(["a"])).unwrap();
    let days = floats(&model.table(Table::Wide).unwrap(), "Intercept");
    // 9999-12-31 at 03:00.
    assert!(days.contains(&2_932_896.125), "{days:?}");
}
