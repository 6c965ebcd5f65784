//! The numeric core on slices and matrices.

use manyfit::{
    Batch, Check, Columns, Device, Error, Errors, Fits, MAX_TERMS, Penalty, Progress, Route, Solver, Spec, Status,
    nalgebra::DMatrix,
};

use crate::common::{GPU, Random, assert_close, slices};

#[track_caller]
fn assert_checked(batch: &Batch<'_>, fits: &Fits) {
    let check = Check::new(batch, fits).unwrap();
    assert!(check.passed(), "{check} at {:?}", check.worst_at);
}

/// Every width, and lengths around each vector, tile and segment.
fn assert_every_size(solver: &Solver, route: Route) {
    let random = &mut Random::new(1);
    for width in 1..=70_usize {
        let edges: &[usize] = if width < 12 || width % 16 < 2 {
            &[255, 256, 257, 511, 512, 513, 1023, 1024, 1025]
        } else {
            &[16 * width + 1]
        };
        let lengths: Vec<usize> =
            [0, 1].into_iter().chain((9..18).map(|more| width + more)).chain(edges.iter().copied()).collect();
        let mut columns = |count| (0..count).map(|_| random.normals(lengths.iter().sum())).collect::<Vec<_>>();
        let (terms, targets) = (columns(width), columns(1 + width % 7));
        let batch = Batch::new(slices(&terms), slices(&targets)).unwrap().groups(lengths).unwrap();
        let fits = solver.fit(&batch).unwrap();
        assert!(
            fits.iter().all(|fit| fit.route() == route) && Check::new(&batch, &fits).unwrap().worst < 1e-12,
            "width {width}"
        );
    }
}

#[test]
fn every_size_matches_the_reference() {
    assert_every_size(&Solver::new(Device::Cpu), Route::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn every_size_matches_the_reference_on_the_gpu() {
    assert_every_size(&GPU, Route::Gpu);
    assert_every_size(&Solver::new(Device::Gpu), Route::Gpu);
}

#[test]
#[ignore = "needs a GPU"]
fn the_most_terms_run_on_the_gpu() {
    let random = &mut Random::new(2);
    let (terms, target): (Vec<_>, _) = ((0..MAX_TERMS).map(|_| random.normals(1300)).collect(), random.normals(1300));
    let batch = Batch::new(slices(&terms), &target).unwrap();
    let (ours, theirs) = (GPU.fit(&batch).unwrap(), Solver::new(Device::Cpu).fit(&batch).unwrap());
    assert_eq!((ours.get(0, 0).route(), theirs.get(0, 0).route()), (Route::Gpu, Route::Cpu));
    assert_close(ours.estimates(), theirs.estimates());
}

on_every_device! {
    fn each_status_applies_where_it_should(solver) {
        let nan = f64::NAN;
        let groups: [(&[[f64; 3]], Status, usize); 9] = [
            (&[[0.0, 1.0, 1.0], [1.0, 3.0, 1.0], [2.0, 2.0, 2.0], [nan, 9.0, 1.0], [3.0, 9.0, 0.0]], Status::Ok, 3),
            (&[[0.0, 1.0, 1.0], [1.0, 3.0, -1.0], [2.0, 2.0, 1.0]], Status::NegativeWeight, 3),
            (&[], Status::TooFewRows, 0),
            (&[[1.0, 2.0, 1.0], [2.0, f64::INFINITY, 1.0], [3.0, 1.0, nan]], Status::TooFewRows, 1),
            (&[[0.1, 1.0, 1.0], [0.1, 2.0, 1.0], [0.1, 4.0, 1.0]], Status::Collinear, 3),
            (&[[0.0, 1.0, 1.0], [1.0, 3.0, 1.0]], Status::Saturated, 2),
            (&[[0.1, 0.3, 1.0], [0.2, 0.6, 1.0], [0.7, 2.1, 1.0]], Status::PerfectFit, 3),
            (&[[0.0, 4.0, 1.0], [1.0, 4.0, 1.0], [2.0, 4.0, 1.0]], Status::PerfectFit, 3),
            (&[[-1e-200, 1.0, 1.0], [0.0, 3.0, 1.0], [1e-200, 2.0, 1.0]], Status::Ok, 3),
        ];
        let [x, y, w]: [Vec<f64>; 3] = [0, 1, 2].map(|column| groups.iter().flat_map(|group| group.0).map(|row| row[column]).collect());
        let batch = Batch::new(&x, &y).unwrap().weights(&w).unwrap().groups(groups.map(|group| group.0.len())).unwrap();
        let fits = solver.fit(&batch).unwrap();
        assert_eq!(fits.iter().map(|fit| (fit.status(), fit.n())).collect::<Vec<_>>(), groups.map(|group| (group.1, group.2)));
        assert_close(fits.get(4, 0).estimates(), &[7.0 / 3.0, nan]);
        assert_close(fits.get(5, 0).std_errors(), &[nan, nan]);
        assert_eq!((fits.get(6, 0).std_errors(), fits.get(7, 0).estimates()), (&[0.0; 2][..], &[4.0, 0.0][..]));
        assert_close(fits.get(8, 0).estimates(), &[2.0, 0.5e200]);
    }

    fn many_equal_columns_leave_the_first(solver) {
        let random = &mut Random::new(3);
        let (x, z, y) = (random.normals(60), random.normals(60), random.normals(60));
        let terms: Vec<&[f64]> = std::iter::repeat_n(&x[..], 30).chain([&z[..]]).collect();
        let (all, two) = (solver.fit(&Batch::new(terms, &y).unwrap()).unwrap(), solver.fit(&Batch::new([&x, &z], &y).unwrap()).unwrap());
        let kept: Vec<usize> = (0..32).filter(|&term| !all.estimates()[term].is_nan()).collect();
        assert_eq!(kept, [0, 1, 31]);
        assert_close(&kept.iter().map(|&term| all.std_errors()[term]).collect::<Vec<_>>(), two.std_errors());
    }

    fn rank_goes_by_the_rounding_of_the_source(solver) {
        let random = &mut Random::new(4);
        let [a, b, y]: [Vec<f32>; 3] = std::array::from_fn(|_| random.normals(50).into_iter().map(|value| value as f32).collect());
        let total: Vec<f32> = a.iter().zip(&b).map(|(a, b)| a + b).collect();
        assert_eq!(solver.fit(&Batch::new([&a, &b, &total], &y).unwrap()).unwrap().get(0, 0).status(), Status::Collinear);
        assert_eq!(solver.fit(&Batch::new([&a, &b], &total).unwrap()).unwrap().get(0, 0).status(), Status::PerfectFit);
        let widened = [&a, &b, &total].map(|column| column.iter().map(|&value| f64::from(value)).collect::<Vec<_>>());
        assert_eq!(solver.fit(&Batch::new(slices(&widened), &y).unwrap()).unwrap().get(0, 0).status(), Status::IllConditioned);
    }

    fn each_of_many_targets_has_its_own_rows(solver) {
        let random = &mut Random::new(5);
        let (terms, weights) = ([random.gappy(700, 0.02), random.normals(700)], random.weights(700));
        let mut targets: Vec<Vec<f64>> = (0..150).map(|target| random.gappy(700, if target % 3 == 0 { 0.0 } else { 0.1 })).collect();
        targets[5] = targets[4].iter().map(|value| value * value).collect();
        let design = Batch::new(slices(&terms), slices(&targets)).unwrap().groups([30, 670]).unwrap().weights(&weights).unwrap();
        let together = solver.fit(&design).unwrap();
        for target in [0, 4, 5, 77, 149] {
            let alone = solver.fit(&design.clone().targets(&targets[target]).unwrap()).unwrap();
            assert_eq!(together.get(1, target).n(), alone.get(1, 0).n());
            assert_close(together.get(1, target).std_errors(), alone.get(1, 0).std_errors());
        }
        assert_checked(&design, &together);
    }

    fn a_long_group_of_timestamps_keeps_its_digits(solver) {
        let rows = 600_000;
        let x: Vec<f64> = (0..rows).map(|row| 1.7e12 + f64::from(row)).collect();
        // The noise is orthogonal to the design, so the line is known exactly.
        let y: Vec<f64> = (0..rows).map(|row| 0.25 * f64::from(row) + [1e3, -1e3, -1e3, 1e3][row as usize % 4]).collect();
        assert_close(solver.fit(&Batch::new(&x, &y).unwrap()).unwrap().estimates(), &[-0.25 * 1.7e12, 0.25]);
        let twos = vec![2.0; x.len()];
        let own_ones = Batch::new([&x, &twos], &y).unwrap().without_intercept();
        assert_close(solver.fit(&own_ones).unwrap().estimates(), &[0.25, -0.125 * 1.7e12]);
    }

    fn a_resident_design_takes_new_targets_and_weights(solver) {
        let (random, lengths) = (&mut Random::new(6), [40, 0, 2, 700, 40, 40]);
        let mut terms = [random.gappy(822, 0.02), random.normals(822), random.codes(822, 2)];
        terms[2][742..782].fill(3.0);
        terms[1].iter_mut().for_each(|value| *value = 1e9 + 1e3 * *value);
        let design = Batch::new(slices(&terms), Columns::none()).unwrap().groups(lengths).unwrap();
        let resident = solver.upload(&design).unwrap();
        let first_step = solver.fit(&design.clone().targets(&random.normals(822)).unwrap()).unwrap().get(3, 0).route();
        let mut weights = random.weights(822);
        (weights[50], weights[800]) = (0.0, -1.0);
        let perfect: Vec<f64> = terms[0].iter().map(|value| if value.is_nan() { 0.0 } else { 2.0 * value + 1.0 }).collect();
        for targets in [vec![random.normals(822)], vec![random.normals(822), random.normals(822), perfect], vec![random.gappy(822, 0.1), random.normals(822)]] {
            let batch = design.clone().targets(slices(&targets)).unwrap();
            let (plain, weighted) = (resident.fit(slices(&targets)).unwrap(), resident.fit_weighted(slices(&targets), &weights).unwrap());
            assert_checked(&batch, &plain);
            assert_checked(&batch.weights(&weights).unwrap(), &weighted);
            assert!(targets.len() == 3 || [plain, weighted].iter().all(|fits| fits.get(3, 0).route() == first_step));
        }
    }
}

#[test]
fn every_layout_gives_the_same_fits() {
    let random = &mut Random::new(7);
    for width in [1, 2, 7, 8, 9, 19] {
        let (x, y) =
            (DMatrix::from_vec(90, width, random.normals(90 * width)), DMatrix::from_vec(90, 2, random.normals(180)));
        let fit = |terms: Columns<'_>| {
            Solver::default().fit(&Batch::new(terms, &y).unwrap().groups([45, 45]).unwrap()).unwrap()
        };
        let (wanted, by_row) = (fit((&x).into()), x.transpose());
        let backwards: Vec<f64> = x.iter().rev().copied().collect();
        let layouts = [
            Columns::row_major(by_row.as_slice(), width),
            Columns::strided(x.as_slice(), 0, [2, 45, width], [45, 1, 90]),
            Columns::strided(&backwards, backwards.len() - 1, [2, 45, width], [-45, -1, -90]),
            Columns::row_major(by_row.as_slice(), width).and_then(|columns| columns.copied()),
        ];
        layouts.into_iter().for_each(|terms| assert_eq!(fit(terms.unwrap()).estimates(), wanted.estimates()));
        let design = x.rows(45, 45).insert_column(0, 1.0);
        let textbook = (design.tr_mul(&design)).try_inverse().unwrap() * design.tr_mul(&y.rows(45, 45));
        assert!((wanted.coefficients(1) - textbook).amax() < 1e-12);
    }
}

#[test]
fn the_gaps_of_a_strided_array_are_free_to_change() {
    let mut pairs: Vec<f64> = (0..40).flat_map(|row| [f64::from(row), 0.0]).collect();
    let (first, y) = (pairs.as_mut_ptr(), Vec::from_iter((0..40).map(|row| f64::from(3 * row + 1))));
    // SAFETY: the elements are the even places of `pairs`, and only odd ones are written.
    let x = unsafe {
        let x = Columns::from_raw_parts(first.cast_const(), [2, 20, 1], [40, 2, 1]).unwrap();
        (0..40).for_each(|row| first.add(2 * row + 1).write(f64::NAN));
        x
    };
    assert_close(Solver::default().fit(&Batch::new(x, &y).unwrap()).unwrap().estimates(), &[1.0, 3.0]);
}

/// Each of these fits would take many minutes, on a column or two that stand for a vast array.
#[test]
fn cancelling_stops_inside_one_fit() {
    let values = Random::new(9).normals(400_000);
    let array =
        |rows: usize, width: usize| Columns::strided(&values, 0, [rows / 4000, 4000, width], [0, 1, 301]).unwrap();
    let (lasso, robust) = (Spec::penalised(Penalty::lasso(1e-6)).unwrap(), Spec::least_squares(Errors::Hc3));
    for (device, spec) in [(Device::Cpu, lasso), (Device::Reference, lasso), (Device::Reference, robust)] {
        let (progress, rows) = (Progress::default(), 40_000_000);
        let batch = Batch::new(array(rows, MAX_TERMS), array(rows, 1)).unwrap().watched(&progress);
        let outcome = std::thread::scope(|scope| {
            // Threads of its own, so that other tests' work cannot queue behind it.
            let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
            let fitting = scope.spawn(move || pool.install(|| Solver::new(device).fit_with(&batch, &spec)));
            while progress.read().1 == 0 {
                std::thread::yield_now();
            }
            progress.cancel();
            fitting.join().unwrap()
        });
        assert!(matches!(outcome, Err(Error::Cancelled)), "{device}");
    }
}

#[test]
fn a_bad_call_is_an_error_that_says_why() {
    let (three, four) = ([1.0, 2.0, 4.0], [1.0, 2.0, 4.0, 8.0]);
    let good = || Batch::new(&four, &four).unwrap();
    let calls = [
        (Batch::new(&three, &four).map(drop), "3 rows"),
        (good().groups([1, usize::MAX]).map(drop), "the groups hold"),
        (good().weights(&three).map(drop), "weight column"),
        (Batch::new(vec![&four[..]; MAX_TERMS + 1], &four).map(drop), "1024"),
        (Columns::row_major(&four, 3).map(drop), "rows of 3"),
        (Columns::strided(&four, 1, [1, 2, 2], [0, 2, 1]).map(drop), "does not lie within"),
        (Solver::default().fit(&Batch::new(&four, Columns::none()).unwrap()).map(drop), "no target"),
        (
            Check::new(&good().groups([2, 2]).unwrap(), &Solver::default().fit(&good()).unwrap()).map(drop),
            "not those of",
        ),
    ];
    for (outcome, cause) in calls {
        assert!(
            matches!(&outcome, Err(Error::Input(message)) if message.contains(cause)),
            "{outcome:?} should say {cause}"
        );
    }
    let progress = Progress::default();
    progress.cancel();
    assert!(matches!(Solver::default().fit(&good().watched(&progress)), Err(Error::Cancelled)));
}

#[test]
fn the_check_notices_a_difference_in_the_eighth_digit() {
    let random = &mut Random::new(8);
    let (x, mut y) = (random.normals(20), random.normals(20));
    let fits = Solver::default().fit(&Batch::new(&x, &y).unwrap().groups([10, 10]).unwrap()).unwrap();
    y[15] += 1e-7;
    let check = Check::new(&Batch::new(&x, &y).unwrap().groups([10, 10]).unwrap(), &fits).unwrap();
    assert_eq!((check.passed(), check.failures, check.worst_at), (false, 1, (1, 0)));
}
