//! Seeded data along curves, for `manyfit devices --test` and `manyfit bench`.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{Batch, Curve, Result};

/// A parameter's name, and the range of its true values.
pub(super) type Truth = (&'static str, f64, f64);

pub(super) const PEAK: (&str, &[Truth]) =
    ("c + a * exp(-((t - m) / w)^2)", &[("c", 5.0, 15.0), ("a", 50.0, 150.0), ("m", 3.0, 7.0), ("w", 0.5, 2.0)]);

/// Equally long groups, whose `t` runs from 0 to 10.
pub(super) struct SeededCurves {
    pub curve: Curve,
    times: Vec<f64>,
    targets: Vec<f64>,
    rows: usize,
}

impl SeededCurves {
    pub fn new((arithmetic, truths): (&str, &[Truth]), groups: usize, rows: usize) -> Result<Self> {
        let curve = Curve::new(arithmetic, &Vec::from_iter(truths.iter().map(|truth| truth.0)), &["t"])?;
        let times = Vec::from_iter((0..rows).map(|row| 10.0 * row as f64 / (rows - 1) as f64));
        let (program, mut random) = (curve.program(false), Xoshiro256PlusPlus::seed_from_u64(0));
        let (mut targets, mut means) = (Vec::with_capacity(groups * rows), Vec::new());
        for _ in 0..groups {
            let parameters = Vec::from_iter(truths.iter().map(|&(_, low, high)| random.random_range(low..high)));
            program.evaluate(&parameters, &[&times], rows, &mut means);
            targets.extend(means.iter().map(|mean| mean + random.random_range(-1.0..1.0)));
        }
        Ok(Self { curve, times: times.repeat(groups), targets, rows })
    }

    pub fn batch(&self) -> Result<Batch<'_>> {
        let lengths = std::iter::repeat_n(self.rows, self.targets.len() / self.rows);
        Batch::new(&self.times, &self.targets)?.groups(lengths)?.curve(&self.curve)
    }
}
