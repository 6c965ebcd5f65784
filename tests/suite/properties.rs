//! What must hold for any data.

use manyfit::{Batch, Options, Table};

use crate::common::{Random, assert_close, assert_same_table, floats, numbers, rows, slices, table, texts, words};

fn panel(random: &mut Random) -> arrow_array::RecordBatch {
    let length = 20 + random.below(300);
    let mut labels =
        |levels: usize| words((0..length).map(|_| format!("k{}", random.below(levels))).collect::<Vec<_>>());
    let (groups, levels) = (labels(9), labels(4));
    let mut gappy = || numbers(random.gappy(length, 0.15));
    table([
        ("g", groups),
        ("s", levels),
        ("x", gappy()),
        ("y", gappy()),
        ("z", gappy()),
        ("w", numbers(random.weights(length))),
    ])
}

const FORMULA: &str = "y + z ~ x + s";

on_every_device! {
    fn a_group_alone_equals_the_group_in_a_batch(solver) {
        for random in (0..12).map(Random::new).collect::<Vec<_>>().iter_mut() {
            let (data, options) = (panel(random), Options { weights: Some("w".into()), ..Options::by(["g"]) });
            let together = solver.fit_table(&data, FORMULA, &options).unwrap().table(Table::Coefficients).unwrap();
            let only = |table, key: &str| rows(table, texts(table, "g").iter().enumerate().filter(|(_, own)| *own == key).map(|(row, _)| row));
            for key in ["k0", "k4", "k8"] {
                let alone = solver.fit_table(only(&data, key), FORMULA, &options).unwrap().table(Table::Coefficients).unwrap();
                assert_same_table(&only(&together, key), &alone);
            }
        }
    }

    fn row_order_and_batch_boundaries_change_nothing(solver) {
        for random in (20..32).map(Random::new).collect::<Vec<_>>().iter_mut() {
            let data = panel(random);
            let (shuffled, cut) = (random.shuffled(&data), random.below(data.num_rows()));
            let batches = vec![shuffled.slice(0, cut), shuffled.slice(cut, 0), shuffled.slice(cut, data.num_rows() - cut)];
            let [ours, theirs] = [batches, vec![data]].map(|data| solver.fit_table(data, FORMULA, &Options::by(["g"])).unwrap());
            [Table::Coefficients, Table::Wide, Table::Models].into_iter().for_each(|kind| assert_same_table(&ours.table(kind).unwrap(), &theirs.table(kind).unwrap()));
        }
    }

    fn one_predictor_gives_covariance_over_variance(solver) {
        for random in (0..30).map(Random::new).collect::<Vec<_>>().iter_mut() {
            let length = 3 + random.below(2000);
            let (x, y) = (random.weights(length), random.normals(length));
            let mean = |values: &[f64]| values.iter().sum::<f64>() / length as f64;
            let covariance = |a: &[f64], b: &[f64]| mean(&a.iter().zip(b).map(|(a, b)| a * b).collect::<Vec<_>>()) - mean(a) * mean(b);
            let slope = covariance(&x, &y) / covariance(&x, &x);
            assert_close(solver.fit(&Batch::new(&x, &y).unwrap()).unwrap().estimates(), &[mean(&y) - slope * mean(&x), slope]);
        }
    }

    fn residuals_are_orthogonal_to_the_design(solver) {
        for random in (0..30).map(Random::new).collect::<Vec<_>>().iter_mut() {
            let (width, length) = (1 + random.below(12), 20 + random.below(900));
            let (terms, y): (Vec<_>, _) = ((0..width).map(|_| random.normals(length)).collect(), random.normals(length));
            let fits = solver.fit(&Batch::new(slices(&terms), &y).unwrap().without_intercept()).unwrap();
            let residual = |row: usize| y[row] - terms.iter().zip(fits.estimates()).map(|(term, slope)| term[row] * slope).sum::<f64>();
            let products: Vec<f64> = terms.iter().map(|term| (0..length).map(|row| term[row] * residual(row)).sum()).collect();
            assert_close(&products, &vec![0.0; width]);
        }
    }
}

#[test]
fn a_large_shuffled_table_gives_the_sorted_one_s_results() {
    let random = &mut Random::new(9);
    for (groups, length) in [(3, 100_000), (60_000, 5)] {
        let sorted = manyfit::Panel {
            groups,
            rows: length,
            terms: 1,
            text_keys: groups > 3,
            missing: 0.01,
            ..Default::default()
        }
        .batch()
        .unwrap();
        let shuffled = random.shuffled(&sorted);
        let [ours, theirs] =
            [&shuffled, &sorted].map(|data| manyfit::fit(data, "y ~ x1", &Options::by(["group"])).unwrap());
        assert_same_table(&ours.table(Table::Wide).unwrap(), &theirs.table(Table::Wide).unwrap());
        let own = ours.table(Table::Rows).unwrap();
        let sums: Vec<f64> = floats(&own, "fitted")
            .iter()
            .zip(floats(&own, "residual"))
            .map(|(fitted, residual)| fitted + residual)
            .collect();
        assert_close(&sums, &floats(&shuffled, "y"));
        assert_eq!(texts(&own, "group"), texts(&shuffled, "group"));
    }
}

#[test]
fn thousands_of_tiny_batches_are_one_table() {
    let data =
        manyfit::Panel { groups: 500, rows: 40, text_keys: true, shuffle: true, ..Default::default() }.batch().unwrap();
    let batches: Vec<_> = (0..data.num_rows()).step_by(4).map(|row| data.slice(row, 4)).collect();
    let [ours, theirs] =
        [batches, vec![data]].map(|data| manyfit::fit(data, "y ~ .", &Options::by(["group"])).unwrap());
    assert_same_table(&ours.table(Table::Rows).unwrap(), &theirs.table(Table::Rows).unwrap());
}
