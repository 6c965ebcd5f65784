//! Messages name an option as the caller writes it, and leave users' text as it is.

use std::{fs, process::Command};

use manyfit::{Error, Model, Options, Panel, StandardErrors};

const SALES: &str = "examples/sales.csv";

/// The text of an error, which must be the variant that programs match on.
fn refusal<T>(result: manyfit::Result<T>) -> String {
    match result.err().expect("it is refused") {
        Error::Input(message) => message,
        other => panic!("{other:?} is not an Error::Input"),
    }
}

fn command(arguments: &[&str]) -> std::process::Output {
    Command::new(env!("CARGO_BIN_EXE_manyfit")).args(arguments).output().unwrap()
}

fn command_refusal(arguments: &[&str]) -> String {
    let output = command(arguments);
    assert_eq!(output.status.code(), Some(2));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn each_interface_reads_its_own_names() {
    let newey_west = Options { se: StandardErrors::NeweyWest, ..Options::default() };
    assert_eq!(refusal(manyfit::fit(SALES, "units ~ price", &newey_west)), "`se=\"newey-west\"` needs `order`");
    let printed = command_refusal(&["fit", SALES, "units ~ price", "--se", "newey-west"]);
    assert_eq!(printed, "error: --se newey-west needs --order\n");

    assert!(refusal(Panel { noise: -1.0, ..Panel::default() }.batch()).starts_with("`noise` must be"));
    assert!(command_refusal(&["generate", "--noise=-1"]).starts_with("error: --noise must be"));

    assert!(refusal(Model::load(SALES)).ends_with("`save` writes those"));
    assert!(command_refusal(&["predict", SALES, SALES]).ends_with("--save writes those\n"));
}

#[test]
fn text_that_looks_like_an_option_stays_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("odd ` and --min-rows.csv");
    fs::write(&path, "a` --dates dmy,y\n01/02/2024,1\n02/01/2024,2\n").unwrap();
    let message = refusal(manyfit::fit(path.as_path(), "y ~ .", &Options::default()));
    for part in ["odd ` and --min-rows.csv", "a` --dates dmy", "use `dates=\"dmy\"` or `dates=\"mdy\"`"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn the_library_names_real_options_and_writes_no_flag_as_text() {
    let help = ["fit", "generate"].map(|verb| String::from_utf8(command(&[verb, "--help"]).stdout).unwrap()).concat();
    let flags: Vec<&str> = help.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').collect();
    let mut mentions = 0;
    let files = glob::glob("src/**/*.rs").unwrap().map(Result::unwrap);
    for file in files.filter(|file| !file.starts_with("src/cli") && !file.ends_with("base/message.rs")) {
        for line in fs::read_to_string(&file).unwrap().lines().filter(|line| !line.trim_start().starts_with("//")) {
            let after = |start: &'static str| line.split(start).skip(1);
            let has_flag = after(" --").chain(after("\"--")).any(|rest| rest.starts_with(char::is_alphabetic));
            assert!(!has_flag, "{}: use opt(..) or choice(..) in {line}", file.display());
            for rest in after("opt(\"").chain(after("choice(\"")) {
                let flag = format!("--{}", rest.split('"').next().unwrap().replace('_', "-"));
                assert!(flags.contains(&flag.as_str()), "{} names {flag}", file.display());
                mentions += 1;
            }
        }
    }
    assert!(mentions > 100);
}
