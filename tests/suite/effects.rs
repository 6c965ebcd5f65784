//! Absorbed effects and instruments, against dummies, explicit formulas and answers that are known by construction.

use arrow_array::RecordBatch;
use manyfit::{
    Batch, Check, Errors, Model, Solver, Spec, Status, Table,
    nalgebra::{DMatrix, DVector},
};
use serde_json::{Value, json};

use crate::common::{
    Random, assert_close, assert_same_table, fitted, floats, numbers, only, options, refusal, rows, table, texts, with,
    words,
};

#[derive(Clone, Copy, Debug)]
enum Links {
    Random,
    Chained,
    Disconnected,
}

impl Links {
    /// A row's levels in two effects, of which the second has about so many.
    fn draw(self, random: &mut Random, levels: usize) -> [usize; 2] {
        let first = random.below(2 * levels);
        match self {
            Self::Random => [first, random.below(levels)],
            Self::Chained => [first, first / 2 + random.below(2)],
            Self::Disconnected => [first, first / 8 * 4 + random.below(4)],
        }
    }
}

const LINKS: [Links; 3] = [Links::Random, Links::Chained, Links::Disconnected];

fn panel(seed: u64, count: usize, links: Links) -> RecordBatch {
    let mut random = Random::new(seed);
    let levels: Vec<[usize; 2]> = (0..count).map(|_| links.draw(&mut random, 10)).collect();
    let shared = random.normals(count);
    let [x, z, z2] = [0.02, 0.01, 0.0].map(|share| random.gappy(count, share));
    let p: Vec<f64> = (0..count).map(|row| z[row] + z2[row] + shared[row] + random.normal()).collect();
    let effects = |row: usize| (levels[row][0] as f64).sin() + levels[row][1] as f64;
    let y = (0..count).map(|row| effects(row) + x[row] - 2.0 * p[row] + shared[row] + random.gappy(1, 0.03)[0]);
    let y: Vec<f64> = y.collect();
    table([
        ("a", words(levels.iter().map(|[first, _]| format!("w{first}")))),
        ("b", numbers(levels.iter().map(|[_, second]| 1e6 * *second as f64))),
        ("c", numbers(random.codes(count, 3))),
        ("g", numbers(random.codes(count, 3))),
        ("arm", words((0..count).map(|_| ["u", "v", "w"][random.below(3)]))),
        ("t", numbers((0..count).map(|row| row as f64))),
        ("w", numbers(random.weights(count))),
        ("y2", numbers(random.gappy(count, 0.05))),
        ("y", numbers(y)),
        ("x", numbers(x)),
        ("p", numbers(p)),
        ("z", numbers(z)),
        ("z2", numbers(z2)),
    ])
}

/// The rows that have `y` and `p`, and are not alone in a level.
fn without_singletons(data: &RecordBatch, effects: &[&str]) -> RecordBatch {
    let (y, levels) = (floats(data, "y"), Vec::from_iter(effects.iter().map(|name| texts(data, name))));
    let mut kept: Vec<usize> = (0..y.len()).filter(|&row| y[row].is_finite()).collect();
    let is_alone = |kept: &[usize], row: usize| {
        levels.iter().any(|own| kept.iter().filter(|&&other| own[other] == own[row]).count() == 1)
    };
    while let Some(at) = kept.iter().position(|&row| is_alone(&kept, row)) {
        kept.remove(at);
    }
    rows(data, kept)
}

#[track_caller]
fn assert_same_columns(got: &RecordBatch, wanted: &RecordBatch, names: &[&str]) {
    let places: Vec<usize> = names.iter().map(|name| wanted.schema_ref().index_of(name).unwrap()).collect();
    assert!(wanted.num_rows() > 0);
    assert_same_table(got, &wanted.project(&places).unwrap());
}

on_every_device! {
    fn absorbing_equals_dummies(solver) {
        let kinds = [json!({}), json!({ "weights": "w", "se": "hc1" }), json!({ "se": "newey-west", "order": "t" })];
        for (seed, links) in (0..9).map(|seed| (seed, LINKS[seed % 3])) {
            let (data, effects) = (panel(seed as u64, 90, links), &["a", "b", "c"][..1 + (seed + seed / 3) % 3]);
            let (kept, kind) = (without_singletons(&data, effects), options(kinds[seed / 3].clone()));
            let dummies: String = effects.iter().map(|name| format!("C({name}) + ")).collect();
            let wanted = manyfit::fit(&kept, &format!("y ~ {dummies}x + arm + offset(p)"), &kind).unwrap();
            let got = solver.fit_table(&data, &format!("y ~ x + arm + offset(p) | {}", effects.join(" + ")), &kind).unwrap();
            let both = |table: Table| [&got, &wanted].map(|model| model.table(table).unwrap());

            let [own, theirs] = both(Table::Coefficients);
            let theirs = only(&theirs, "term", |term| term == "x" || term.starts_with("arm"));
            assert_same_columns(&own, &theirs, &["term", "estimate", "std_error", "p_value", "n"]);
            let [own, theirs] = both(Table::Models);
            assert_same_columns(&own, &theirs, &["df_resid", "r_squared", "adj_r_squared", "sigma", "log_likelihood", "aic", "bic"]);
            assert_eq!((floats(&own, "n_dropped"), texts(&own, "status")), (vec![(90 - kept.num_rows()) as f64], vec!["ok".into()]));

            // The dummies know which new rows have no answer, too.
            let new = panel(99, 150, Links::Random);
            let [own, theirs] = [&got, &wanted].map(|model| model.predict(&new).unwrap());
            assert_same_columns(&own, &theirs, &["fitted", "residual"]);
            let [own, theirs] = [own, theirs].map(|all| only(&all, "status", |status| status == "not_estimable"));
            assert_eq!(floats(&own, "row"), floats(&theirs, "row"));
        }
    }

    fn a_term_that_instruments_itself_gives_least_squares(solver) {
        let data = panel(1, 200, Links::Random);
        for kind in [json!({}), json!({ "weights": "w", "se": "hc1" }), json!({ "cluster": ["a", "b"] })] {
            let kind = options(with(kind, json!({ "by": ["g"], "hypothesis": ["p - x", "p, x"] })));
            for (plain, staged) in [("p + x", "x | p ~ p"), ("0 + p + x", "0 + x | p ~ I(2 * p - x)"), ("p + x | c", "x | c | p ~ p + z")] {
                let [wanted, got] = [plain, staged].map(|terms| solver.fit_table(&data, &format!("y + y2 ~ {terms}"), &kind).unwrap());
                for table in [Table::Coefficients, Table::Models, Table::Tests, Table::Covariance, Table::Rows] {
                    let mut wanted = wanted.table(table).unwrap();
                    wanted.schema().index_of("condition").into_iter().for_each(|at| _ = wanted.remove_column(at));
                    assert_same_table(&got.table(table).unwrap(), &wanted);
                }
            }
        }
    }
}

/// Each cell has two rows that lie as far above its effects as below, so those distances are what absorbing must leave.
#[test]
fn many_levels_keep_their_digits_however_they_are_linked() {
    for (links, ways, size) in [
        (Links::Random, 2, 1e3),
        (Links::Chained, 2, 1e9),
        (Links::Disconnected, 2, 1.0),
        (Links::Chained, 3, 1e6),
        (Links::Random, 3, 1.0),
    ] {
        let (mut random, mut codes) = (Random::new(5), [(); 3].map(|()| Vec::<u32>::new()));
        let [mut x, mut y, mut left_x, mut left_y, mut weights] = [(); 5].map(|()| Vec::<f64>::new());
        for _ in 0..9000 {
            let ([first, second], third) = (links.draw(&mut random, 1100), random.below(7));
            let effects = |phase: f64| {
                (size * (first as f64 / 300.0 + phase).sin()).round()
                    + (size * (second as f64 * phase).cos()).round()
                    + (third * (ways - 2)) as f64
            };
            let ([dx, dy], weight) =
                ([(); 2].map(|()| (1024.0 * random.normal()).round() / 1024.0), random.weights(1)[0]);
            for sign in [1.0, -1.0] {
                codes.iter_mut().zip([first, second, third]).for_each(|(codes, level)| codes.push(level as u32));
                for (all, value) in [
                    (&mut x, effects(1.0) + sign * dx),
                    (&mut y, effects(2.0) + sign * (dx + dy)),
                    (&mut left_x, sign * dx),
                    (&mut left_y, sign * (dx + dy)),
                    (&mut weights, weight),
                ] {
                    all.push(value);
                }
            }
        }
        let (effects, spec) =
            (Vec::from_iter(codes[..ways].iter().map(Vec::as_slice)), Spec::least_squares(Errors::Hc0));
        let batch = Batch::new(&x, &y).and_then(|batch| batch.weights(&weights)?.absorbing(&effects)).unwrap();
        let left = Batch::new(&left_x, &left_y).and_then(|batch| batch.weights(&weights)).unwrap().without_intercept();
        let fits = [&batch, &left].map(|batch| Solver::default().fit_with(batch, &spec).unwrap());
        let [got, wanted] = fits.each_ref().map(|fits| fits.get(0, 0));
        assert_eq!(got.status(), Status::Ok, "{links:?}, {ways}");
        assert_close(
            &[got.estimates()[0], got.std_errors()[0], got.rss(), got.within_r_squared().unwrap()],
            &[wanted.estimates()[0], wanted.std_errors()[0], wanted.rss(), wanted.r_squared()],
        );
        assert!(Check::new(&batch, &fits[0]).unwrap().passed());
    }
}

#[test]
fn two_stages_follow_their_formulas_at_any_scale() {
    let (mut random, count) = (Random::new(2), 60);
    let [x, z1, z2, z3, shared, noise] = [(); 6].map(|()| DVector::from_vec(random.normals(count)));
    let (p, q, ones) = (&z1 + &z2 + &shared, 0.3 * &z3 - &z1 + noise + &x, DVector::repeat(count, 1.0));
    let y = &x - 2.0 * &p + &q + shared + DVector::from_vec(random.normals(count));
    let matrix = |columns: &[&DVector<f64>]| DMatrix::from_fn(count, columns.len(), |row, column| columns[column][row]);
    let hat = |own: DMatrix<f64>| &own * own.tr_mul(&own).try_inverse().unwrap() * own.transpose();
    let (design, full, short) =
        (matrix(&[&ones, &p, &x, &q]), hat(matrix(&[&ones, &x, &z1, &z2, &z3])), hat(matrix(&[&ones, &x])));
    let (explained, bread) = (&full * &design, design.tr_mul(&(&full * &design)).try_inverse().unwrap());
    let estimates = &bread * explained.tr_mul(&y);
    let residuals = &y - &design * &estimates;
    let scores = DMatrix::from_diagonal(&residuals) * explained * &bread;
    let (both, residual_maker) = (matrix(&[&p, &q]), DMatrix::identity(count, count) - &full);
    let whitened =
        &both * both.tr_mul(&(residual_maker * &both)).cholesky().unwrap().l().try_inverse().unwrap().transpose();
    let cragg_donald = whitened.tr_mul(&((&full - &short) * &whitened)).symmetric_eigenvalues().min() * 55.0 / 3.0;

    for scale in [1.0, 1e-200, 1e200] {
        let (terms, target, instruments) =
            (matrix(&[&p, &x, &q]) * scale, &y * scale, matrix(&[&z1, &z2, &z3]) / scale);
        let batch = Batch::new(&terms, &target).and_then(|batch| batch.instrumenting(&[0, 2], &instruments)).unwrap();
        for (errors, covariance) in
            [(Errors::Classical, &bread * residuals.norm_squared() / 56.0), (Errors::Hc0, scores.tr_mul(&scores))]
        {
            let fits = Solver::default().fit_with(&batch, &Spec::least_squares(errors)).unwrap();
            let scaled = |mut all: DVector<f64>| {
                all[0] *= scale;
                all
            };
            assert_close(fits.estimates(), scaled(estimates.clone()).as_slice());
            assert_close(fits.std_errors(), scaled(covariance.diagonal().map(f64::sqrt)).as_slice());
            assert_close(&[fits.get(0, 0).first_stage_f().unwrap()], &[cragg_donald]);
        }
    }
}

#[test]
fn each_group_is_what_it_would_be_alone_and_once_saved() {
    let (data, new) = (panel(3, 420, Links::Disconnected), panel(4, 200, Links::Random));
    let kinds = [
        ("y + y2 ~ x + arm | a + b", json!({ "cluster": ["a"] })),
        ("y ~ x + I(2 * b) + x:C(c) | c^arm + b + c", json!({ "weights": "w" })),
        ("y + y2 ~ x | b | p + p:arm ~ z * arm + C(a)", json!({ "se": "hc1" })),
        ("y ~ x | p ~ poly(z, 2) + lag(z2, rows=1)", json!({ "order": "t", "interval": "confidence" })),
        ("y ~ 1 | a + b", json!({})),
    ];
    for (formula, kind) in kinds {
        let kind = with(kind, json!({ "by": ["g"], "check": true }));
        let model = manyfit::fit(&data, formula, &options(kind.clone())).unwrap();
        assert!(model.summary().unwrap().check.unwrap().passed(), "{formula}");
        let mut bytes = Vec::new();
        model.save_to(&mut bytes).unwrap();
        let (saved, predictions) = (Model::from_bytes(bytes).unwrap(), model.predict(&new).unwrap());
        assert!(texts(&predictions, "status").contains(&"ok".into()));
        assert_same_table(&saved.predict(&new).unwrap(), &predictions);
        for table in [Table::Coefficients, Table::Models, Table::Covariance] {
            let (all, is_second) = (model.table(table).unwrap(), |key: &str| key.starts_with('1'));
            assert_same_table(&saved.table(table).unwrap(), &all);
            assert_same_table(
                &only(&all, "g", is_second),
                &fitted(&only(&data, "g", is_second), formula, kind.clone(), table),
            );
        }
    }
}

#[test]
fn a_term_that_the_effects_explain_can_be_neither_tested_nor_changed() {
    let data = panel(6, 120, Links::Chained);
    let kind = options(json!({ "hypothesis": ["x", "z + t", "t", "z"] }));
    let column = |name: &str| (floats(&data, name), floats(&data, "b"));
    let with_t = |more: f64| {
        let ((z, b), own) = (column("z"), |name| (name, data[name].clone()));
        let t = numbers(z.iter().zip(b).map(|(z, b)| z + (b / 1e6).sqrt() + more));
        table([own("y"), own("x"), own("z"), own("a"), own("b"), ("t", t)])
    };
    let model = manyfit::fit(with_t(0.0), "y ~ x + z + t | a + b", &kind).unwrap();
    assert_eq!(
        texts(&model.table(Table::Tests).unwrap(), "status"),
        ["collinear", "collinear", "not_estimable", "not_estimable"]
    );
    let wanted = fitted(&data, "y ~ x + z | a + b", json!({}), Table::Rows);
    assert_same_table(&model.predict(with_t(0.0)).unwrap(), &wanted);
    assert!(floats(&model.predict(with_t(0.01)).unwrap(), "fitted").iter().all(|value| value.is_nan()));
}

#[test]
fn a_fit_without_terms_keeps_its_row() {
    let data = table([
        ("g", numbers([1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 3.0])),
        ("arm", words(["u", "v", "v", "u", "u", "u", "u"])),
        ("y", numbers([1.0, 2.0, 4.0, 3.0, 5.0, 9.0, 1.0])),
    ]);
    let got = fitted(
        &data,
        "y ~ arm | g",
        json!({ "by": ["g"], "moderate": true, "pool": true, "adjust": "bh" }),
        Table::Coefficients,
    );
    assert_eq!([texts(&got, "term"), texts(&got, "status")], [["arm[v vs u]", "", ""], ["ok", "ok", "too_few_rows"]]);
    assert_close(&floats(&got, "estimate"), &[2.0, f64::NAN, f64::NAN]);
}

#[test]
fn a_bad_group_gets_a_status() {
    let status = |x: &[f64], y: &[f64], levels: &[u32], instrument: &[f64]| {
        let mut batch = Batch::new(x, y).unwrap();
        batch = if levels.is_empty() { batch } else { batch.absorbing(&[levels]).unwrap() };
        batch = if instrument.is_empty() { batch } else { batch.instrumenting(&[0], instrument).unwrap() };
        let fits = Solver::default().fit(&batch).unwrap();
        assert!(Check::new(&batch, &fits).unwrap().passed());
        (fits.get(0, 0).status(), fits.get(0, 0).n())
    };
    let (x, y, pairs) = ([0.1, 0.1, 0.7, 0.7], [1.0, 4.0, 2.0, 8.0], [0, 0, 1, 1]);
    assert_eq!(status(&x, &y, &[0, 1, 2, 3], &[]), (Status::TooFewRows, 0));
    assert_eq!(status(&y, &x, &[0, 1, 1, 3], &[]), (Status::Saturated, 2));
    assert_eq!(status(&x, &y, &pairs, &[]), (Status::Collinear, 4));
    assert_eq!(status(&y, &x, &pairs, &[]), (Status::PerfectFit, 4));
    assert_eq!(status(&x, &y, &[], &[0.3, 0.9, 0.3, 0.9]), (Status::NotIdentified, 4));
    assert_eq!(status(&x, &y, &[], &[0.3; 4]), (Status::NotIdentified, 4));
    assert_eq!(status(&y, &x, &pairs, &x), (Status::NotIdentified, 4));
    assert_eq!(status(&[0.3; 4], &y, &[], &x), (Status::Collinear, 4));
}

#[test]
fn what_does_not_combine_is_refused() {
    let data = panel(7, 30, Links::Random);
    let refused = |formula: &str, kind: &Value, word: &str| {
        let why = refusal(manyfit::fit(&data, formula, &options(kind.clone())));
        assert!(why.contains(word), "{formula} with {kind}: {why}");
    };
    for kind in [
        json!({ "family": "gamma" }),
        json!({ "lasso": 0.1 }),
        json!({ "loss": "huber" }),
        json!({ "non_negative": true }),
    ] {
        refused("y ~ x | p ~ z", &kind, "instruments are for least squares");
    }
    let kinds = [
        json!({ "family": "binomial", "firth": true }),
        json!({ "quantile": 0.5 }),
        json!({ "window": "9", "order": "t" }),
        json!({ "permutations": 9 }),
        json!({ "se": "hc3" }),
        json!({ "diagnostics": true }),
    ];
    for kind in &kinds {
        ["y ~ x | a", "y ~ x | p ~ z"].into_iter().for_each(|formula| refused(formula, kind, "does not combine"));
    }
    refused("y ~ x | a", &json!({ "interval": "confidence" }), "does not combine");
    refused("y ~ x | p ~ z", &json!({ "moderate": true }), "does not combine");
    for (formula, word) in [
        ("y ~ each(z*) | p ~ z", "does not combine"),
        ("y ~ x |", "joined by `+`"),
        ("y ~ x | a:b", "combined by `^`"),
        ("y ~ x | log(b)", "are columns"),
        ("y ~ x | a | b", "expected `~`"),
        ("y ~ x | p ~ z | a", "in that order"),
        ("y ~ x | firm", "firm"),
        ("y ~ x | p ~ 1", "take terms"),
        ("y ~ x | p ~ x", "needs an instrument"),
        ("y ~ 1 | p + x ~ z", "needs an instrument"),
        ("y ~ p | p ~ z", "before the `|`"),
    ] {
        refused(formula, &json!({}), word);
    }
    let (x, codes) = ([1.0, 2.0, 4.0], [0, 0, 0]);
    let batch = Batch::new(&x, &x).and_then(|batch| batch.absorbing(&[&codes])).unwrap();
    assert!(
        refusal(Solver::default().fit_with(&batch, &Spec::quantile(0.5).unwrap()))
            .contains("give the effects as terms")
    );
    assert!(refusal(Solver::default().upload(&batch)).contains("uploaded"));
}

#[test]
fn three_effects_keep_their_digits_beside_a_date_and_under_very_unequal_weights() {
    let (mut random, count) = (Random::new(1), 3000);
    let [a, b, c, days] = [6, 4, 3, 60].map(|levels| random.codes(count, levels));
    let data = table([
        ("g", numbers((0..count).map(|row| (row / 50) as f64))),
        ("a", numbers(a)),
        ("b", numbers(b)),
        ("c", numbers(c)),
        ("day", numbers(days.iter().map(|day| 19_735.4 + day))),
        ("w", numbers(random.weights(count))),
        ("y", numbers(random.normals(count))),
    ]);
    for (term, weights) in [("day", "w"), ("I(day - 19765)", "w^4")] {
        let [absorbed, dummies] = ["| a + b + c", "+ C(a) + C(b) + C(c)"].map(|effects| {
            fitted(&data, &format!("y ~ {term} {effects}"), json!({ "by": ["g"], "weights": weights }), Table::Rows)
        });
        // A row that is alone in its level has no effect.
        let statuses = texts(&absorbed, "status");
        let kept = |table| rows(table, (0..count).filter(|&row| statuses[row] != "unseen_level"));
        assert!(kept(&absorbed).num_rows() > count - 10);
        assert_same_table(&kept(&absorbed), &kept(&dummies));
    }
}

/// Effects in several ways, some of them nested or combined from others, for rows that each occur twice.
fn overlapping_effects(random: &mut Random) -> Vec<Vec<u32>> {
    let rows = 4 + random.below(40);
    let mut effects: Vec<Vec<u32>> = Vec::new();
    for _ in 0..3 + random.below(3) {
        let (levels, known) = (2 + random.below(12), effects.len());
        let effect = match (random.below(3), known) {
            (0, 1..) => effects[random.below(known)].iter().map(|level| level / 3).collect(),
            (1, 2..) => (0..rows).map(|row| effects[0][row] / 4 * 20 + effects[1][row]).collect(),
            _ => (0..rows).map(|_| random.below(levels) as u32).collect(),
        };
        effects.push(effect);
    }
    effects.into_iter().map(|effect| effect.repeat(2)).collect()
}

fn df_resid(effects: &[Vec<u32>], random: &mut Random) -> usize {
    let (x, y) = (random.normals(effects[0].len()), random.normals(effects[0].len()));
    let batch = Batch::new(&x, &y).unwrap().absorbing(&Vec::from_iter(effects.iter().map(Vec::as_slice))).unwrap();
    Solver::default().fit(&batch).unwrap().get(0, 0).df_resid().unwrap()
}

#[test]
fn effects_cost_the_rank_of_their_dummies_in_any_order() {
    for seed in 0..150 {
        let mut random = Random::new(seed);
        let mut effects = overlapping_effects(&mut random);
        let rows = effects[0].len();
        // Two rows' product over all dummies is the number of levels that they share.
        let shared = |i: usize, j: usize| effects.iter().filter(|effect| effect[i] == effect[j]).count() as f64;
        let rank =
            DMatrix::from_fn(rows, rows, shared).symmetric_eigenvalues().iter().filter(|own| **own > 1e-8).count();
        for _ in 0..effects.len() {
            effects.rotate_left(1);
            assert_eq!(df_resid(&effects, &mut random), rows - rank - 1, "seed {seed}");
        }
    }
}

#[test]
fn large_nested_effects_cost_nothing() {
    let mut random = Random::new(1);
    let workers: Vec<u32> = (0..24_000).map(|row| row / 8).collect();
    let (teams, years) = (workers.iter().map(|worker| worker / 2).collect(), (0..24_000).map(|row| row % 8).collect());
    let mut effects = [years, teams, workers];
    for _ in 0..3 {
        effects.rotate_left(1);
        assert_eq!(df_resid(&effects, &mut random), 24_000 - (3000 + 8 - 1) - 1);
    }
}
