//! A weight for each value of each target gives the fits of each target alone.

use manyfit::{Batch, Check, Errors, Family, Glm, Loss, Spec, Status};

use crate::common::{Random, assert_close};

const LENGTHS: [usize; 4] = [30, 0, 700, 25];

on_every_device! {
    fn each_target_gets_its_own_weighted_fit(solver) {
        let (random, rows) = (&mut Random::new(1), LENGTHS.iter().sum());
        let (x, shared) = (random.gappy(rows, 0.03), Vec::from_iter((0..rows).map(|_| random.uniform(0.5, 2.0))));
        let targets = [0.0, 0.1, 0.0].map(|gaps| Vec::from_iter(random.gappy(rows, gaps).into_iter().map(f64::exp)));
        let mut own = [(); 3].map(|()| Vec::from_iter((0..rows).map(|_| random.below(5) as f64)));
        own[2][rows - 1] = -1.0;
        let whole = Batch::new(&x, targets.each_ref()).and_then(|batch| batch.groups(LENGTHS)).unwrap();
        let whole = whole.weights(&shared).and_then(|batch| batch.target_weights(own.each_ref())).unwrap();
        let gamma = Spec::glm(Glm::new(Family::Gamma), Errors::Hc1).unwrap();
        for spec in [Spec::default(), Spec::least_squares(Errors::Ar1), Spec::m_estimate(Loss::Huber), gamma] {
            let fits = solver.fit_with(&whole, &spec).unwrap();
            assert!(Check::new(&whole, &fits).unwrap().passed());
            assert_eq!((fits.get(0, 2).status(), fits.get(3, 2).status()), (Status::Ok, Status::NegativeWeight));
            for (target, (values, own)) in targets.iter().zip(&own).enumerate() {
                let weights = Vec::from_iter(own.iter().zip(&shared).map(|(own, shared)| own * shared));
                let alone = Batch::new(&x, values).and_then(|batch| batch.groups(LENGTHS)?.weights(&weights)).unwrap();
                for (group, wanted) in solver.fit_with(&alone, &spec).unwrap().iter().enumerate() {
                    let found = fits.get(group, target);
                    assert_eq!((found.status(), found.n()), (wanted.status(), wanted.n()));
                    assert_close(found.estimates(), wanted.estimates());
                    assert_close(found.std_errors(), wanted.std_errors());
                    assert_close(&[found.log_likelihood()], &[wanted.log_likelihood()]);
                }
            }
        }
    }
}
