//! Curves from text, for batches of slices.

use crate::{
    base::error::{Error, Result, refuse},
    base::text::quote,
    data::formula::Parsed,
    model::options::Options,
    numeric::spec::{Curve, Start},
};

impl Curve {
    /// Parses arithmetic in some `parameters` and `variables`, which stand for a batch's terms in their order.
    ///
    /// ```
    /// use manyfit::{Batch, Curve, Solver, Spec, Status};
    ///
    /// let time = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
    /// let signal = [99.0, 61.5, 36.0, 22.9, 13.2, 8.4];
    /// let decay = Curve::new("a * exp(-k * t)", &["a", "k"], &["t"])?.within(&[0.0; 2], &[f64::INFINITY; 2])?;
    /// let fits = Solver::default().fit_with(&Batch::new(&time, &signal)?.curve(&decay)?, &Spec::curve(None)?)?;
    ///
    /// assert_eq!(fits.get(0, 0).status(), Status::Ok);
    /// assert!((fits.get(0, 0).estimates()[1] - 0.5).abs() < 0.01);
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn new(arithmetic: &str, parameters: &[&str], variables: &[&str]) -> Result<Self> {
        let make = || {
            if let Some(name) = parameters.iter().find(|name| variables.contains(name)) {
                refuse!("{} is both a parameter and a variable", quote(name));
            }
            let curve =
                Parsed::arithmetic(arithmetic, &Vec::from_iter(parameters.iter().map(|&name| name.to_owned())))?;
            let Some(names) = curve.input_names() else {
                refuse!("a curve on slices has no labels, `lag` or `scale`; give such a column as a variable");
            };
            let place = |name: &&str| {
                let unknown = || Error::Input(format!("{} is neither a parameter nor a variable", quote(name)));
                variables.iter().position(|variable| variable == name).ok_or_else(unknown)
            };
            curve.compile(&names.iter().map(place).collect::<Result<Vec<_>>>()?, variables.len())
        };
        Options::default().spelled(make())
    }

    /// Bounds each parameter. An infinite bound is none.
    pub fn within(self, lower: &[f64], upper: &[f64]) -> Result<Self> {
        Self { lower: lower.to_vec(), upper: upper.to_vec(), ..self }.checked(lower.len().max(upper.len()))
    }

    /// Gives each parameter a start. One that is NaN is searched.
    pub fn starting_at(self, starts: &[f64]) -> Result<Self> {
        let start = |&value: &f64| if value.is_nan() { Start::Search } else { Start::Number(value) };
        Self { starts: starts.iter().map(start).collect(), ..self }.checked(starts.len())
    }

    fn checked(self, given: usize) -> Result<Self> {
        if [self.starts.len(), self.lower.len(), self.upper.len()] != [given; 3] {
            refuse!("a curve needs one start, or one bound of each kind, for each of its parameters");
        }
        (0..given).try_for_each(|at| self.check(at, &format!("parameter {at}"))).map(|()| self)
    }

    /// Refuses bounds that leave a parameter no room, and a start outside them.
    pub(crate) fn check(&self, parameter: usize, name: &str) -> Result<()> {
        let (lower, upper) = (self.lower[parameter], self.upper[parameter]);
        match self.starts[parameter] {
            _ if lower.is_nan() || upper.is_nan() || lower >= upper => refuse!(
                "the lower bound of {name} must be below its upper one, but they are {lower} and {upper}; to fix a parameter, write its value in the formula"
            ),
            Start::Number(start) if !start.is_finite() => refuse!("the start of {name} must be finite, not {start}"),
            Start::Number(start) if start < lower || start > upper => {
                refuse!("the start of {name} is {start}, which is outside its bounds, {lower} to {upper}")
            }
            _ => Ok(()),
        }
    }
}
