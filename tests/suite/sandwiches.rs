//! Robust errors of many short fits, which share vectors.

mod missing_errors;

use manyfit::{Batch, Device, Errors, Route, Solver, Spec};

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
