//! One line for each group of an Arrow batch.

use std::sync::Arc;

use manyfit::{
    Format, Options, Table,
    arrow_array::{ArrayRef, Float64Array, RecordBatch, StringArray},
};

fn main() -> manyfit::Result<()> {
    let sensor = StringArray::from(vec!["roof", "cellar", "roof", "cellar", "roof", "cellar", "roof", "shed"]);
    let day = Float64Array::from(vec![1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 1.0]);
    let drift = Float64Array::from(vec![0.11, 0.52, 0.19, 0.49, 0.33, 0.47, 0.38, 0.2]);
    let readings = RecordBatch::try_from_iter([
        ("sensor", Arc::new(sensor) as ArrayRef),
        ("day", Arc::new(day)),
        ("drift", Arc::new(drift)),
    ])?;

    let model = manyfit::fit(readings, "drift ~ day", &Options::by(["sensor"]))?;
    model.write(Table::Coefficients, Format::Table, std::io::stdout())?;
    println!("{}", model.summary()?);
    Ok(())
}
