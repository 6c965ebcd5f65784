//! Robust errors and F, above all of many short fits, which share vectors.

mod missing_errors;

use manyfit::{Batch, Device, Errors, Route, Solver, Spec};
use nalgebra::{DMatrix, DVector};

use crate::common::{Random, assert_close, slices};

#[test]
fn every_lane_has_the_errors_of_the_reference() {
    let (random, reference) = (&mut Random::new(1), Solver::new(Device::Reference));
    let kinds =
        [Errors::Hc0, Errors::Hc1, Errors::Hc2, Errors::Hc3, Errors::NeweyWest(None), Errors::NeweyWest(Some(40))];
    let mut quick = 0;
    for round in 0..180 {
        // Around 28 rows, the default number of lags changes.
        let lengths: Vec<usize> = (0..11).map(|_| if round % 4 == 0 { 30 } else { 20 + random.below(16) }).collect();
        let (rows, gaps) = (lengths.iter().sum(), [0.0, 0.04][random.below(2)]);
        let mut terms: Vec<Vec<f64>> = (0..round % 5).map(|_| random.gappy(rows, gaps / 4.0)).collect();
        for term in &mut terms {
            match random.below(5) {
                0 => term[..rows / 2].fill(2.5),
                1 => term.iter_mut().for_each(|value| *value += 1e6),
                _ => {}
            }
        }
        let targets: Vec<Vec<f64>> = (0..1 + 2 * random.below(2)).map(|_| random.gappy(rows, gaps)).collect();
        let weights = random.weights(rows);
        let mut batch = Batch::new(slices(&terms), slices(&targets)).unwrap().groups(lengths).unwrap();
        if random.chance(0.4) {
            batch = batch.weights(&weights).unwrap();
        }
        if random.chance(0.4) && !terms.is_empty() {
            batch = batch.without_intercept();
        }
        let spec = Spec::least_squares(kinds[round % kinds.len()]);
        let wanted = reference.fit_with(&batch, &spec).unwrap();
        for _ in [2, 4, 8].into_iter().filter(|&lanes| manyfit::use_vectors_of(lanes)) {
            for (got, wanted) in Solver::new(Device::Cpu).fit_with(&batch, &spec).unwrap().iter().zip(wanted.iter()) {
                assert_eq!(got.status(), wanted.status(), "round {round}");
                assert_close(got.std_errors(), wanted.std_errors());
                let (ours, theirs) = (got.f_statistic(), wanted.f_statistic());
                assert!(
                    (ours / theirs - 1.0).abs() < 1e-7 || (ours.is_nan() && theirs.is_nan()),
                    "round {round}: {ours}, {theirs}"
                );
                quick += usize::from(got.route() == Route::Cpu);
            }
        }
    }
    assert!(quick > 2000 || !manyfit::use_vectors_of(4), "{quick}");
}

/// With q slopes and q + 1 clusters, the meat is SᵀS for any q of the clusters' sums and the last, which is minus their
/// total. So F follows from one linear solve with those q sums, whose condition number is the root of the meat's.
#[test]
fn f_has_nine_digits_where_the_meat_is_nearly_singular() {
    let (random, rows) = (&mut Random::new(2), 18);
    let clusters = Vec::from_iter((0..rows as u32).map(|row| row % 3));
    let mut hardest = 0.0_f64;
    for round in 0..40_000 {
        let [a, b, y] = [(); 3].map(|()| random.gappy(rows, 0.0));
        let centred = |values: &[f64]| {
            let values = DVector::from_column_slice(values);
            values.add_scalar(-values.mean())
        };
        let basis = DMatrix::from_columns(&[centred(&a), centred(&b)]).qr().q();
        let coordinates = basis.tr_mul(&centred(&y));
        let residuals = centred(&y) - &basis * &coordinates;
        let sum =
            |term, cluster| (cluster..rows).step_by(3).map(|row| basis[(row, term)] * residuals[row]).sum::<f64>();
        let sums = DMatrix::from_fn(2, 2, sum);
        let condition = sums.norm_squared() / sums.determinant().abs();
        if !(3e2..1e5).contains(&condition) {
            continue;
        }
        hardest = hardest.max(condition);
        let solved = sums.lu().solve(&coordinates).unwrap();
        let chi_square = solved.norm_squared() - solved.sum().powi(2) / 3.0;
        let wanted = chi_square / 2.0 / (3.0 / 2.0 * 17.0 / 15.0);

        let plain = || Batch::new(vec![&a[..], &b[..]], vec![&y[..]]).unwrap().clustered_by(&[&clusters]).unwrap();
        let one_level = vec![0; rows];
        for (batch, device) in [
            (plain(), Device::Cpu),
            (plain(), Device::Reference),
            (plain().absorbing(&[&one_level]).unwrap(), Device::Cpu),
        ] {
            let fits = Solver::new(device).fit_with(&batch, &Spec::least_squares(Errors::Clustered)).unwrap();
            let got = fits.iter().next().unwrap().f_statistic();
            assert!((got / wanted - 1.0).abs() < 1e-9, "round {round} on {device:?}: {got}, {wanted}");
        }
    }
    assert!(hardest > 1e4, "{hardest}");
}
