//! What is particular to a GPU, `manyfit devices` and `manyfit bench`.

use manyfit::{Batch, Check, Columns, Device, Options, Panel, Route, Solver};

use crate::common::{GPU, Random, fails, folder, manyfit, succeeds};

#[test]
fn a_small_job_opens_no_device() {
    let solver = Solver::default();
    let table = Panel { terms: 40, rows: 100, groups: 50, ..Panel::default() }.batch().unwrap();
    solver.fit_table(table, "y ~ .", &Options { permutations: Some(9), ..Options::by(["group"]) }).unwrap();
    solver.upload(&Batch::new(&[1.0, 2.0, 4.0], Columns::none()).unwrap()).unwrap();
    assert!(!solver.has_loaded_driver());
}

#[test]
#[ignore = "needs a GPU"]
fn values_that_are_sent_narrow_lose_nothing() {
    let kinds: [fn(f64) -> f64; 9] = [
        |value| value * 1e-42,
        |value| value * 5e37,
        |value| value.powi(31) * 1e-9,
        |value| 16e6 + value * 3.0,
        |value| (value * 90.0).round().clamp(-127.0, 127.0),
        |value| (value * 90.0).round().clamp(-128.0, 128.0),
        |value| (value * 3e4).round().clamp(-32_767.0, 32_767.0),
        |value| (value * 3e4).round().clamp(-32_768.0, 32_768.0),
        |value| if value > 1.5 { f64::NAN } else { -value.exp() },
    ];
    let (random, lengths) = (&mut Random::new(1), [31, 32, 33, 64, 257, 700]);
    for (index, kind) in kinds.into_iter().enumerate() {
        let mut normals = || random.normals(lengths.iter().sum());
        let [x, y] = [normals(), normals()]
            .map(|values| Vec::from_iter(values.into_iter().map(|value| f64::from(kind(value) as f32))));
        let batch = Batch::new(&x, &y).unwrap().groups(lengths).unwrap();
        for fits in [GPU.fit(&batch).unwrap(), GPU.upload(&batch).unwrap().fit(&y).unwrap()] {
            assert!(fits.iter().any(|fit| fit.route() == Route::Gpu), "kind {index}");
            assert!(Check::new(&batch, &fits).unwrap().worst < 1e-11, "kind {index}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn many_submissions_and_buffers_work_on_one_thread_and_on_many() {
    // A submission takes 65,535 groups, and a resident design's buffer eight submissions.
    let (random, lengths) = (&mut Random::new(2), (0..560_000).map(|group| if group % 1000 == 7 { 0 } else { 5 }));
    let [x, y] = [(); 2].map(|()| random.normals(lengths.clone().sum()));
    let batch = Batch::new(&x, Columns::from(&y)).unwrap().groups(lengths).unwrap();
    let cpu = Solver::new(Device::Cpu).fit(&batch).unwrap();
    for threads in [1, 9] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let fits = pool.install(|| GPU.upload(&batch).unwrap().fit(&y).unwrap());
        assert_eq!(fits.iter().last().unwrap().route(), Route::Gpu);
        let same = |(ours, theirs): (&f64, &f64)| (ours - theirs).abs() < 1e-9 || (ours.is_nan() && theirs.is_nan());
        assert!(fits.estimates().iter().zip(cpu.estimates()).all(same));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_kernel_passes_the_test_of_devices() {
    let (folder, adapter) = (folder(&[]), manyfit::AdapterChoice::default().adapters().remove(0));
    let report = succeeds(&mut manyfit(folder.path(), &["devices", "--test"]));
    assert!(report.starts_with(&adapter.name) && report.contains("Every kernel agrees"), "{report}");
    let plain = report.lines().filter(|line| line.starts_with("ok ") && !line.contains("matrices"));
    assert_eq!(plain.count(), if adapter.float64 { 15 } else { 10 });
    assert!(report.contains("matrices") || std::env::var_os("MANYFIT_MATRICES").is_none(), "{report}");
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

#[test]
#[ignore = "needs a GPU"]
fn many_fits_from_a_thread_pool_do_not_nest() {
    use rayon::prelude::*;

    thread_local!(static DEPTH: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
    let (x, y) = ([0.0, 1.0, 2.0, 4.0], [1.0, 3.0, 2.0, 6.0]);
    let depth = |_| {
        let depth = DEPTH.replace(DEPTH.get() + 1);
        let fits = crate::common::GPU.fit(&manyfit::Batch::new(&x, &y).unwrap()).unwrap();
        DEPTH.set(depth);
        assert_eq!(fits.get(0, 0).route(), manyfit::Route::Gpu);
        depth
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    assert_eq!(pool.install(|| (0..64).into_par_iter().with_max_len(1).map(depth).max()), Some(0));
}
