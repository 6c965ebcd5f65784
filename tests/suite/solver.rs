//! The numeric core on slices and matrices.

use manyfit::{
    Batch, Check, Columns, Device, Error, Errors, Fits, Inference, MAX_TERMS, Penalty, Progress, Route, Solver, Spec,
    Status, nalgebra::DMatrix,
};

use crate::{
    accuracy::at_each_width,
    common::{GPU, Random, assert_close, slices},
    exact,
};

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

    fn slices_get_robust_errors_and_penalties_whether_resident_or_not(solver) {
        let random = &mut Random::new(11);
        let (terms, y, weights) = ([random.normals(160), random.weights(160)], random.normals(160), random.weights(160));
        let codes = [random.codes(160, 9), random.codes(160, 5)];
        let [a, b] = codes.each_ref().map(|codes| codes.iter().map(|&code| 1000 * code as u32).collect::<Vec<_>>());
        let plain = Batch::new(slices(&terms), &y).unwrap().groups([70, 90]).unwrap();
        let own = [vec![1.0; 90], terms[0][70..].to_vec(), terms[1][70..].to_vec()];
        let own_codes = codes.map(|codes| codes[70..].to_vec());
        let kinds = [
            (Errors::Hc1, plain.clone(), exact::Errors::White(1), 87),
            (Errors::Hc3, plain.clone(), exact::Errors::White(3), 87),
            (Errors::NeweyWest(Some(2)), plain.clone(), exact::Errors::NeweyWest(2), 87),
            (Errors::Clustered, plain.clone().clustered_by(&[&a]).unwrap(), exact::Errors::Clustered(&own_codes[..1]), 8),
            (Errors::Clustered, plain.clone().clustered_by(&[&a, &b]).unwrap(), exact::Errors::Clustered(&own_codes), 4),
        ];
        for (errors, batch, kind, df) in kinds {
            let (spec, resident) = (Spec::least_squares(errors), solver.upload(&batch).unwrap());
            let weighted = resident.fit_with(&y, Some((&weights).into()), &spec);
            let runs = [(solver.fit_with(&batch, &spec), None), (resident.fit_with(&y, None, &spec), None), (weighted, Some(&weights[70..]))];
            for (fits, weights) in runs.map(|(fits, weights)| (fits.unwrap(), weights)) {
                let (fit, wanted) = (fits.get(1, 0), exact::fit(&own, &y[70..], weights, &kind));
                assert!(wanted.error(fit.estimates(), fit.std_errors()) < 1e-9 && fit.df_tests() == Some(df), "{errors:?}");
            }
        }
        let lasso = exact::Objective { l1: 0.01, per_weight: true, intercept: true, ..Default::default() };
        let fits = solver.upload(&plain).unwrap().fit_with(&y, None, &crate::penalties::spec(&lasso)).unwrap();
        let fit = fits.get(1, 0);
        assert!(lasso.error(&own[1..], &y[70..], None, fit.estimates(), fit.rss().sqrt()) < 1e-9);
        assert!(fit.df_resid().is_none() && fit.p_values().iter().all(|p| p.is_nan()));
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

/// Neighbours in a vector differ in length, level, rank, status and step.
#[test]
fn a_fit_in_a_lane_has_the_bits_that_it_has_alone() {
    at_each_width(|| {
        let (random, solver) = (&mut Random::new(10), Solver::new(Device::Cpu));
        for (width, intercept) in (0..=9).chain([32]).flat_map(|width| [(width, true), (width + 1, false)]) {
            let lengths: Vec<usize> = (0..40).map(|_| width + random.below(20)).collect();
            let mut columns = vec![Vec::new(); width + 1];
            for (group, &length) in lengths.iter().enumerate() {
                let mut own: Vec<Vec<f64>> = (0..=width).map(|_| random.normals(length)).collect();
                let (some, first) = (random.below(width + 1), own[0].clone());
                match group % 9 {
                    0 => own[some].fill(0.3),
                    1 => own[some].fill(0.0),
                    2 => own[some] = first,
                    3 => own[some].iter_mut().zip(first).for_each(|(own, first)| *own = first + 1e-4 * *own),
                    4 => own[some] = random.gappy(length, 0.2),
                    5 => own[some].iter_mut().for_each(|value| *value *= 1e-170),
                    _ => {}
                }
                columns.iter_mut().zip(own).for_each(|(column, own)| column.extend(own));
            }
            let fit = |rows: std::ops::Range<usize>, lengths: &[usize]| {
                let own: Vec<&[f64]> = columns.iter().map(|column| &column[rows.clone()]).collect();
                let batch = Batch::new(own[..width].to_vec(), own[width]).unwrap().groups(lengths.to_vec()).unwrap();
                let batch = if intercept { batch } else { batch.without_intercept() };
                let fits = solver.fit(&batch).unwrap();
                assert_checked(&batch, &fits);
                fits.iter()
                    .map(|fit| format!("{fit:?} {:?}", (fit.rank(), fit.rss(), fit.r_squared(), fit.condition())))
                    .collect::<Vec<_>>()
            };
            let mut start = 0;
            for (together, &length) in fit(0..columns[0].len(), &lengths).into_iter().zip(&lengths) {
                assert_eq!([together], fit(start..start + length, &[length])[..], "width {width}");
                start += length;
            }
        }
    });
}

#[test]
fn targets_that_lie_row_by_row_keep_their_digits() {
    at_each_width(|| {
        let random = &mut Random::new(12);
        for (rows, width, count) in [(5, 1, 16), (77, 6, 147), (1100, 16, 83), (9, 0, 70)] {
            let mut terms: Vec<Vec<f64>> = (0..width).map(|_| random.normals(2 * rows)).collect();
            let mut targets = DMatrix::from_fn(count, 2 * rows, |target, row| {
                let signal: f64 = terms.iter().map(|term| term[row]).sum();
                10.0_f64.powi(target as i32 % 11) + signal + 0.1_f64.powi(target as i32 % 7) * random.normal()
            });
            targets.row_mut(3).fill(0.7);
            for spoiled in 0..4 {
                match (spoiled, terms.first_mut()) {
                    (1, _) => targets[(count - 1, rows - 1)] = f64::NAN,
                    (2, _) => targets.row_mut(1).iter_mut().for_each(|value| *value *= 1e-170),
                    (3, Some(term)) => term[2 * rows - 2] = f64::NAN,
                    _ => {}
                }
                let batch = Batch::new(slices(&terms), Columns::row_major(targets.as_slice(), count).unwrap()).unwrap();
                let batch = batch.groups([rows, rows]).unwrap();
                let fits = Solver::new(Device::Cpu).fit(&batch).unwrap();
                assert_checked(&batch, &fits);
                assert_eq!(fits.get(1, 0).route(), Route::Cpu);
            }
        }
    });
}

#[test]
fn tests_and_intervals_are_r_s() {
    let (x, y) = ([0.0, 1.0, 2.0, 3.0, 1.0, 2.0], [1.0, 3.0, 2.0, 6.0, 1.0, 5.0]);
    let fits = Solver::default().fit(&Batch::new(&x, &y).unwrap().groups([4, 2]).unwrap()).unwrap();
    // With two degrees of freedom, p is 1 - |t| / √(2 + t²).
    let (statistics, critical) = ([0.9 / 1.47_f64.sqrt(), 1.4 / 0.42_f64.sqrt()], 4.302652729749462);
    assert_close(&fits.get(0, 0).p_values(), &statistics.map(|t| 1.0 - t / (2.0 + t * t).sqrt()));
    let (low, high) = fits.get(0, 0).intervals(0.95).unwrap()[1];
    assert_close(&[low, high], &[-1.0, 1.0].map(|side| 1.4 + side * critical * 0.42_f64.sqrt()));
    let all = Inference::of(fits.iter(), 0.95).unwrap();
    assert_close(&all.statistics, &[statistics[0], statistics[1], f64::NAN, f64::NAN]);
    assert_close(&all.conf_high[1..], &[high, f64::NAN, f64::NAN]);
    assert!([0.0, 95.0, f64::NAN].iter().all(|&level| fits.get(0, 0).intervals(level).is_err()));
}

#[test]
fn every_layout_gives_the_same_fits() {
    let random = &mut Random::new(7);
    for width in [1, 2, 3, 4, 5, 7, 8, 9, 19] {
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
        (good().clustered_by(&[&[1, 2, 3]]).map(drop), "cluster column"),
        (good().clustered_by(&[]).map(drop), "one way or in two"),
        (Solver::default().fit(&good().clustered_by(&[&[1, 1, 2, 2]]).unwrap()).map(drop), "only Errors::Clustered"),
        (Solver::default().fit_with(&good(), &Spec::least_squares(Errors::Clustered)).map(drop), "needs a batch with"),
        (Spec::penalised(Penalty::elastic_net(1.0, 2.0)).map(drop), "from 0 to 1"),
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
