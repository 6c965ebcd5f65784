//! The command's outputs, exit codes and manners.

use std::{fs, io::Read, process::Stdio};

use manyfit::{Options, Table};

use crate::common::{fails, floats, folder, manyfit, succeeds};

const DATA: (&str, &[u8]) =
    ("data.csv", b"g,t,x,y\n=1+1,1,0,1\n=1+1,2,1,3\n=1+1,3,2,2\n=1+1,3,3,6\n-5,1,1,1\n\x1b[2J<b>,1,1,\n");
const FIT: [&str; 4] = ["fit", "data.csv", "y ~ x", "--by=g"];

fn fit<'a>(more: &[&'a str]) -> Vec<&'a str> {
    [&FIT[..], more].concat()
}

#[test]
fn each_format_holds_the_same_numbers_and_keeps_text_text() {
    let folder = folder(&[DATA]);
    let run = |more: &[&str]| succeeds(&mut manyfit(folder.path(), &fit(more)));
    let csv = run(&["--table=wide"]);
    assert!(
        csv.starts_with("g,target,Intercept,x,n,r_squared,status\n")
            && csv.contains("\n-5,y,,,1,,too_few_rows\n")
            && csv.contains("\n'=1+1,y,0."),
        "{csv}"
    );
    let json: serde_json::Value = serde_json::from_str(&run(&["--table=wide", "--format=json"])).unwrap();
    assert_eq!((&json[2]["g"], &json[0]["x"], &json[2]["n"]), (&"=1+1".into(), &serde_json::Value::Null, &4.into()));
    let shown = run(&["--format=table"]);
    assert!(shown.contains("\\u{1b}[2J") && !shown.contains('\x1b') && shown.contains(" 0.648074 "), "{shown}");

    let mean = |file: &str| {
        run(&["-o", file]);
        floats(
            &manyfit::fit(folder.path().join(file).as_path(), "std_error ~ 1", &Options::by(["term"]))
                .unwrap()
                .table(Table::Wide)
                .unwrap(),
            "Intercept",
        )
    };
    assert_eq!([mean("out.parquet"), mean("out.arrow")], [mean("out.csv"), mean("out.csv")]);

    run(&["--report=page.html"]);
    let page = fs::read_to_string(folder.path().join("page.html")).unwrap();
    assert!(
        page.contains("<bdi>=1+1</bdi>")
            && page.contains("too_few_rows</code></td><td>2</td>")
            && !page.contains("<script")
    );
}

#[test]
fn a_long_table_is_shortened_and_a_closed_pipe_is_quiet() {
    let folder = folder(&[]);
    succeeds(&mut manyfit(folder.path(), &["generate", "--groups=20000", "--rows=6", "-o", "data.parquet"]));
    let fit = ["fit", "data.parquet", "y ~ .", "--by=group"];
    let shown = succeeds(manyfit(folder.path(), &fit).arg("--format=table"));
    assert!(shown.lines().count() < 50 && shown.contains("80000 rows") && shown.contains("20000  y"), "{shown}");

    let mut child = manyfit(folder.path(), &fit).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let ended = child.wait_with_output().unwrap();
    assert!(ended.status.success() && ended.stderr.is_empty());
}

#[test]
fn the_summary_goes_to_standard_error_unless_quiet() {
    let folder = folder(&[DATA]);
    let said = |more: &[&str]| String::from_utf8(manyfit(folder.path(), &fit(more)).output().unwrap().stderr).unwrap();
    assert_eq!(said(&[]), "3 fits (1 ok, 2 too_few_rows); 1 row dropped\n");
    assert!(said(&["--check", "--threads=1"]).contains("check: all 3 fits agree with the reference"));
    assert_eq!(said(&["--check", "--quiet"]), "");
    assert!(said(&["--table=rows"]).contains("no_fit"));

    fs::write(folder.path().join("data.csv"), "g,x,y\na,1,2\nA,2,3\n").unwrap();
    assert!(said(&["--quiet"]).starts_with("warning: column `g`: `A` and `a` differ only in case"));
}

#[test]
fn an_output_is_replaced_only_on_success_and_never_the_input() {
    let folder = folder(&[DATA, ("out.csv", b"earlier")]);
    fs::hard_link(folder.path().join("data.csv"), folder.path().join("alias.csv")).unwrap();
    fails(&mut manyfit(folder.path(), &["fit", "data.csv", "y ~ absent", "-o", "out.csv"]), 2, &["absent"]);
    for more in [["-o", "./data.csv"], ["-o", "alias.csv"], ["--report", "data.csv"]] {
        fails(&mut manyfit(folder.path(), &fit(&more)), 2, &["is the input"]);
    }
    fails(&mut manyfit(folder.path(), &fit(&["-o", "absent/out.csv"])), 2, &["absent/out.csv"]);
    let read = |name| fs::read(folder.path().join(name)).unwrap();
    assert_eq!(
        (read("out.csv"), read("data.csv"), folder.path().read_dir().unwrap().count()),
        (b"earlier".to_vec(), DATA.1.to_vec(), 3)
    );
    succeeds(&mut manyfit(folder.path(), &fit(&["-o", "out.csv"])));
    assert!(read("out.csv").starts_with(b"g,target,term"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_exit_1() {
    let folder = folder(&[DATA]);
    for format in ["--format=csv", "--format=parquet", "--format=arrow"] {
        fails(&mut manyfit(folder.path(), &fit(&["-o", "/dev/full", format])), 1, &["No space left"]);
    }
}

#[test]
fn without_a_gpu_asking_for_one_is_exit_1_and_auto_uses_the_cpu() {
    let folder = folder(&[DATA]);
    let hidden = |more: &[&str]| {
        let mut command = manyfit(folder.path(), more);
        command.env("WGPU_ADAPTER_NAME", "no such adapter");
        command
    };
    let advice = match std::env::consts::OS {
        "windows" => "DX12",
        "macos" => "Metal",
        _ => "mesa-vulkan-drivers",
    };
    fails(&mut hidden(&fit(&["--device=gpu"])), 1, &["no such adapter", advice]);
    assert!(succeeds(&mut hidden(&fit(&["--table=models"]))).contains(",cpu,ok"));
    assert!(succeeds(&mut hidden(&["devices"])).contains("none found"));
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_is_listed_and_can_be_chosen_by_name_and_backend() {
    let (folder, adapter) = (folder(&[DATA]), manyfit::AdapterChoice::default().adapters().remove(0));
    assert!(succeeds(&mut manyfit(folder.path(), &["devices"])).contains(&format!("*  {}", adapter.name)));
    let choice = [
        "--device=gpu",
        "--table=models",
        "--adapter",
        &adapter.name.to_uppercase(),
        "--backend",
        &adapter.backend.to_string(),
    ];
    assert!(succeeds(&mut manyfit(folder.path(), &fit(&choice))).contains(",gpu,ok"));
    let bench = succeeds(&mut manyfit(folder.path(), &["bench", "--shape=50x40x5", "--runs=1"]));
    assert!(bench.contains("gpu     resident") && bench.contains("SOFTWARE") == adapter.is_software(), "{bench}");
    let timed = ["bench", "--shape=200x1000x40", "--runs=1", "--format=json"];
    let report: serde_json::Value = serde_json::from_str(&succeeds(&mut manyfit(folder.path(), &timed))).unwrap();
    // Each device has a cold, a warm and a resident run.
    let figure = |run: usize, name: &str| report["shapes"][0]["measurements"][run][name].as_f64();
    let ceiling = figure(1, "host_ms").unwrap() / figure(4, "host_ms").unwrap();
    assert!(figure(1, "ceiling").is_none() && (figure(4, "ceiling").unwrap() / ceiling - 1.0).abs() < 1e-9, "{report}");
}

#[test]
fn options_that_make_no_sense_are_refused() {
    let cases: [(&[&str], &str); 21] = [
        (&["--level=95"], "between 0 and 1"),
        (&["--ridge", "-1"], "not negative"),
        (&["--ridge=1", "--lasso=1"], "one penalty"),
        (&["--lasso=1", "--se=hc1"], "no errors"),
        (&["--l1-ratio=0.5"], "needs --elastic-net"),
        (&["--standardize"], "needs --ridge"),
        (&["--se=hc1", "--cluster=t"], "does not combine"),
        (&["--cluster=t,x,y"], "one or two"),
        (&["--se=newey-west"], "needs --order"),
        (&["--se=newey-west", "--order=t"], "`=1+1` have the value `3`"),
        (&["--lags=2"], "--lags needs"),
        (&["--order=t", "--se=hc1"], "--order needs"),
        (&["--window=3"], "needs --order"),
        (&["--window=3d", "--order=t"], "dates or times"),
        (&["--window=3m", "--order=t"], "90d"),
        (&["--window=3", "--order=x", "--min-rows=4"], "more than a window"),
        (&["--window=3", "--order=x", "--table=average"], "one fit for each group"),
        (&["--permutations=9", "--test=q"], "`q` is not a term"),
        (&["--permutations=9", "--weights=t"], "exchangeable"),
        (&["--permutations=9", "--table=wide"], "--table coefficients"),
        (&["--predict=data.csv", "--table=wide"], "--predict"),
    ];
    let folder = folder(&[DATA]);
    cases.into_iter().for_each(|(more, cause)| fails(&mut manyfit(folder.path(), &fit(more)), 2, &[cause]));
}

#[test]
fn a_generated_panel_gives_back_its_coefficients() {
    let folder = folder(&[]);
    let generate = [
        "generate",
        "--groups=40",
        "--targets=2",
        "--noise=0",
        "--shuffle",
        "--text-keys",
        "--seed=3",
        "--truth=truth.csv",
    ];
    let panel = succeeds(&mut manyfit(folder.path(), &generate));
    assert_eq!(panel, succeeds(manyfit(folder.path(), &generate).arg("--threads=1")));
    fs::write(folder.path().join("panel.csv"), panel).unwrap();
    let wide = |file: &str, formula, by: &[&str]| {
        manyfit::fit(folder.path().join(file).as_path(), formula, &Options::by(by.to_vec()))
            .unwrap()
            .table(Table::Wide)
            .unwrap()
    };
    let (found, truth) = (wide("panel.csv", "y* ~ .", &["group"]), wide("truth.csv", "x3 ~ 1", &["group", "target"]));
    crate::common::assert_close(&floats(&found, "x3"), &floats(&truth, "Intercept"));
    assert_eq!(floats(&found, "n"), [30.0; 80]);
}

#[test]
fn bench_and_completions_print_what_they_promise() {
    let folder = folder(&[]);
    let json = succeeds(&mut manyfit(folder.path(), &["bench", "--shape=200x30x4", "--device=cpu", "--format=json"]));
    let report: serde_json::Value = serde_json::from_str(&json).unwrap();
    let measured = report["shapes"][0]["measurements"].as_array().unwrap();
    assert_eq!(
        measured.iter().map(|one| one["mode"].as_str().unwrap()).collect::<Vec<_>>(),
        ["cold", "warm", "resident"]
    );
    assert!(measured.iter().all(|one| one["ms"].as_f64() > Some(0.0)
        && one["checked_fits"] == 200
        && one["worst_difference"].as_f64() < Some(1e-9)));
    assert!(succeeds(&mut manyfit(folder.path(), &["completions", "bash"])).contains("--half-life"));
}

#[test]
fn a_check_counts_only_the_fits_that_it_compares() {
    // In the second group `z` is nearly `x`, and in the third it is `x`, which only the reference can decide.
    let near = [("a", 1.0), ("b", 1e-9), ("c", 0.0)].map(|(group, gap)| {
        let row = |x: f64| format!("{group},{x},{},{}\n", x + gap * (x * x).sin(), x.cos());
        (0..9).map(f64::from).map(row).collect::<String>()
    });
    let said = |groups: &[String]| {
        let folder = folder(&[("data.csv", format!("g,x,z,y\n{}", groups.concat()).as_bytes())]);
        let checked = ["fit", "data.csv", "y ~ x + z", "--by=g", "--check"];
        fails(manyfit(folder.path(), &checked).arg("--device=reference"), 2, &["--check", "itself"]);
        String::from_utf8(manyfit(folder.path(), &checked).output().unwrap().stderr).unwrap()
    };
    assert!(said(&near).contains("check: 1 fits agree with the reference; 2 skipped"), "{}", said(&near));
    assert!(said(&near[1..]).ends_with(
        "no fit was compared with the reference; 2 skipped as ill-conditioned or from the reference itself\n"
    ));
}
