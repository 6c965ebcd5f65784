//! Three inputs to twelve outputs: one W for each of a thousand devices, from nalgebra matrices.

use manyfit::{Batch, Solver, nalgebra::DMatrix};

fn main() -> manyfit::Result<()> {
    let (devices, readings) = (1000, 50);
    let inputs = DMatrix::from_fn(devices * readings, 3, |row, input| ((row * (input + 2)) as f64).sin());
    let gains = DMatrix::from_fn(3, 12, |input, output| (input + 1) as f64 + output as f64 / 10.0);
    let noise = DMatrix::from_fn(devices * readings, 12, |row, output| ((row * row + output) as f64).cos() / 100.0);
    let outputs = &inputs * gains + noise;

    let batch = Batch::new(&inputs, &outputs)?.groups(vec![readings; devices])?;
    let fits = Solver::default().fit(&batch)?;

    println!("W of the first device, with the intercepts in its first row:{:.2}", fits.coefficients(0));
    println!("R squared of its last output: {:.5}", fits.get(0, 11).r_squared());
    Ok(())
}
