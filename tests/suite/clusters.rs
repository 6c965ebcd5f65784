//! Clusters that are combinations of columns, or missing.

use manyfit::{Batch, Errors, Model, Solver, Spec, Table, arrow_array::RecordBatch};
use serde_json::json;

use crate::common::{Random, assert_close, assert_same_table, fitted, floats, numbers, options, refusal, table, with};

/// `ab` and `abc` number the combinations of `a`, `b` and `c`. The column `b^c` has nothing to do with `b` or `c`.
fn sample(count: usize) -> RecordBatch {
    let mut random = Random::new(3);
    let [g, a, mut b, c, other] = [count / 200, 4, 3, 5, 7].map(|levels| random.codes(count, levels));
    b.iter_mut().step_by(17).for_each(|level| *level = f64::NAN);
    let ab = Vec::from_iter(a.iter().zip(&b).map(|(a, b)| 10.0 * a + b));
    let abc = Vec::from_iter(ab.iter().zip(&c).map(|(ab, c)| 10.0 * ab + c));
    let (x, y) = (random.normals(count), random.normals(count));
    let names = ["g", "a", "b", "c", "ab", "abc", "other", "b^c", "x", "y"];
    table(names.into_iter().zip([g, a, b, c, ab, abc, other.clone(), other, x, y].map(numbers)))
}

#[test]
fn a_combination_clusters_as_a_column_that_numbers_it() {
    let data = sample(600);
    for (written, numbered) in [
        (json!(["a^b"]), json!(["ab"])),
        (json!(["c ^ a ^ b"]), json!(["abc"])),
        (json!(["c", "a^b"]), json!(["c", "ab"])),
        (json!(["a^b", "a^c^b"]), json!(["ab", "abc"])),
        (json!(["b^c"]), json!(["other"])),
    ] {
        for formula in ["y ~ x + C(a)", "y ~ x | a^b + c"] {
            for name in [Table::Coefficients, Table::Models] {
                let [got, wanted] = [&written, &numbered]
                    .map(|cluster| fitted(&data, formula, json!({ "by": ["g"], "cluster": cluster }), name));
                assert_same_table(&got, &wanted);
            }
        }
    }
    for (cluster, cause) in
        [(json!(["a^a"]), "twice"), (json!(["a^b", "b^a"]), "twice"), (json!(["a^d"]), "no column `d`")]
    {
        let why = refusal(manyfit::fit(&data, "y ~ x", &options(json!({ "cluster": cluster }))));
        assert!(why.contains(cause), "{why}");
    }
}

#[test]
fn a_combination_is_spilled_and_saved() {
    let (data, by) = (sample(20_000), json!({ "by": ["g"] }));
    let wanted = fitted(&data, "y ~ x", with(by.clone(), json!({ "cluster": ["ab"] })), Table::Coefficients);
    let model =
        manyfit::fit(&data, "y ~ x", &options(with(by, json!({ "cluster": ["a^b"], "memory": "1MB" })))).unwrap();
    assert!(!model.is_in_memory());
    assert_same_table(&model.table(Table::Coefficients).unwrap(), &wanted);
    let folder = tempfile::tempdir().unwrap();
    model.save(folder.path().join("model.parquet")).unwrap();
    let loaded = Model::load(folder.path().join("model.parquet")).unwrap();
    assert_same_table(&loaded.table(Table::Coefficients).unwrap(), &wanted);
}

#[test]
fn a_row_without_a_cluster_is_left_out_of_a_batch() {
    let data = sample(200);
    let [x, y, b] = ["x", "y", "b"].map(|name| floats(&data, name));
    let codes = Vec::from_iter(b.iter().map(|&level| if level.is_nan() { u32::MAX } else { level as u32 }));
    let wanted = floats(&fitted(&data, "y ~ x", json!({ "cluster": ["b"] }), Table::Coefficients), "std_error");
    let clustered = |targets| Batch::new(&x, targets).unwrap().clustered_by(&[&codes]).unwrap();
    for batch in [clustered(&y), clustered(&x).targets(&y).unwrap()] {
        let fits = Solver::default().fit_with(&batch, &Spec::least_squares(Errors::Clustered)).unwrap();
        assert_close(fits.std_errors(), &wanted);
    }
}
