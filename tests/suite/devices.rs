//! `manyfit devices` and `manyfit bench`.

use crate::common::{fails, folder, manyfit, succeeds};

#[test]
#[ignore = "needs a GPU"]
fn every_kernel_passes_the_test_of_devices() {
    let (folder, adapter) = (folder(&[]), manyfit::AdapterChoice::default().adapters().remove(0));
    let report = succeeds(&mut manyfit(folder.path(), &["devices", "--test"]));
    assert!(report.starts_with(&adapter.name) && report.contains("Every kernel agrees"), "{report}");
    assert_eq!(report.lines().filter(|line| line.starts_with("ok ")).count(), if adapter.float64 { 13 } else { 8 });
}

#[test]
fn the_test_of_devices_fails_without_a_gpu() {
    fails(&mut manyfit(folder(&[]).path(), &["devices", "--test", "--adapter=no such one"]), 1, &["no usable GPU"]);
}

#[test]
fn bench_times_permutation_tests() {
    let arguments = ["bench", "--shape=20x30x4", "--permutations=99", "--device=cpu", "--format=json"];
    let report: serde_json::Value =
        serde_json::from_str(&succeeds(&mut manyfit(folder(&[]).path(), &arguments))).unwrap();
    let (shape, warm) = (&report["shapes"][0], &report["shapes"][0]["measurements"][1]);
    assert!(shape["shuffles"] == 99 && warm["mode"] == "warm" && warm["ms"].as_f64() > Some(0.0), "{shape}");
    assert!(warm["checked_fits"] == 20 && warm["worst_difference"] == 0.0, "{shape}");
}
