//! A `Solver`'s covariances, residuals and predictions are those of the tables.

use manyfit::{Batch, Columns, Errors, Family, Glm, Loss, Penalty, Solver, Spec, Table, arrow_array::RecordBatch};
use serde_json::json;

use crate::common::{Random, assert_close, floats, numbers, options, refusal, table, with};

const LENGTHS: [usize; 5] = [2500, 1, 40, 60, 30];

struct Sample {
    x: Vec<f64>,
    /// Collinear with `x` in the third group of the rows that are fitted.
    u: Vec<f64>,
    targets: [Vec<f64>; 2],
    weights: Vec<f64>,
    firms: Vec<u32>,
    table: RecordBatch,
}

fn sample(seed: u64, is_new: bool) -> Sample {
    let (mut random, count) = (Random::new(seed), LENGTHS.iter().sum());
    let groups = LENGTHS.iter().enumerate().flat_map(|(group, &length)| vec![group as f64; length]);
    let (groups, x, mut u) = (Vec::from_iter(groups), random.gappy(count, 0.02), random.normals(count));
    for row in (0..count).filter(|&row| groups[row] == 2.0 && (!is_new || row % 2 == 0)) {
        u[row] = 2.0 * x[row] + 1.0;
    }
    let targets = [0.0, 0.05].map(|gaps| Vec::from_iter(random.gappy(count, gaps).into_iter().map(f64::exp)));
    let (weights, firms) = (random.weights(count), random.codes(count, 4 + usize::from(is_new)));
    let columns = [
        ("g", &groups),
        ("x", &x),
        ("u", &u),
        ("y1", &targets[0]),
        ("y2", &targets[1]),
        ("w", &weights),
        ("firm", &firms),
    ];
    let table = table(columns.map(|(name, values)| (name, numbers(values.clone()))));
    Sample { x, u, targets, weights, firms: firms.into_iter().map(|firm| firm as u32).collect(), table }
}

#[test]
fn covariances_residuals_and_predictions_are_the_tables() {
    let (old, new) = (sample(1, false), sample(2, true));
    let gamma = Spec::glm(Glm::new(Family::Gamma), Errors::Hc1).unwrap();
    for (effects, spec, kind) in [
        ("", Spec::default(), json!({})),
        ("", Spec::least_squares(Errors::Hc3), json!({ "se": "hc3" })),
        ("", gamma, json!({ "family": "gamma", "se": "hc1" })),
        ("", Spec::m_estimate(Loss::Huber), json!({ "loss": "huber" })),
        ("", Spec::penalised(Penalty::ridge(2.0)).unwrap(), json!({ "ridge": 2.0 })),
        ("| firm", Spec::default(), json!({})),
    ] {
        let [batch, new_batch] =
            [(&old, old.targets.each_ref().into()), (&new, Columns::none())].map(|(rows, targets)| {
                let batch = Batch::new([&rows.x, &rows.u], targets).unwrap().groups(LENGTHS).unwrap();
                if effects.is_empty() { batch } else { batch.absorbing(&[&rows.firms]).unwrap() }
            });
        let fits = Solver::default().fit_detailed(&batch.weights(&old.weights).unwrap(), &spec).unwrap();
        let options = options(with(kind, json!({ "by": ["g"], "weights": "w" })));
        let model = manyfit::fit(&old.table, &format!("y1 + y2 ~ x + u {effects}"), &options).unwrap();

        let rows = model.table(Table::Rows).unwrap();
        assert_close(fits.fitted().transpose().as_slice(), &floats(&rows, "fitted"));
        assert_close(fits.residuals().transpose().as_slice(), &floats(&rows, "residual"));
        let predictions = fits.predict(&new_batch).unwrap();
        assert_close(predictions.transpose().as_slice(), &floats(&model.predict(&new.table).unwrap(), "fitted"));
        assert!(predictions.iter().filter(|value| value.is_finite()).count() > predictions.len() / 2);

        if let Ok(covariances) = model.table(Table::Covariance) {
            let unknown = vec![f64::NAN; fits.get(0, 0).estimates().len().pow(2)];
            let of_fit =
                |fit| fits.covariance(fit / 2, fit % 2).map_or(unknown.clone(), |matrix| matrix.as_slice().to_vec());
            assert_close(&Vec::from_iter((0..2 * LENGTHS.len()).flat_map(of_fit)), &floats(&covariances, "covariance"));
        } else {
            assert_eq!((options.ridge, fits.covariance(0, 0)), (Some(2.0.into()), None));
        }
    }
}

#[test]
fn new_rows_must_be_like_those_that_were_fitted() {
    let (x, y) = ([1.0, 2.0, 4.0], [1.0, 3.0, 4.0]);
    let batch = || Batch::new(&x, &y).unwrap();
    let fits = Solver::default().fit_detailed(&batch(), &Spec::default()).unwrap();
    for (new, cause) in [
        (batch().groups([1, 2]), "groups"),
        (Batch::new([&x[..], &x], &y), "terms"),
        (batch().absorbing(&[&[0, 0, 0]]), "effects"),
        (batch().offset(&x), "offsets"),
    ] {
        assert!(refusal(fits.predict(&new.unwrap())).contains(cause));
    }
    assert!(fits.predict(&Batch::new(&x[..0], Columns::none()).unwrap()).unwrap().is_empty());
}
