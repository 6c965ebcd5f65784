//! Many least-squares problems of any lengths, and the pieces that the solvers cut them into.

mod block;
mod clusters;
mod columns;
mod effects;
mod layouts;
mod random;
mod reader;
mod sample;
mod scheme;
mod transpose;
mod views;

use std::{ops::Range, sync::Arc};

pub(crate) use block::{Block, Part, Parts};
pub use columns::{Columns, Float};
pub(crate) use columns::{Source, TEXT_EPSILON, lies_within};
pub(crate) use effects::{Effects, Instruments};
pub(crate) use layouts::Slices;
pub(crate) use random::RandomTerm;
pub(crate) use reader::Reader;
pub(crate) use sample::{Sample, map_columns};
pub(crate) use scheme::{Clustering, Scheme};

use crate::{
    base::{
        error::{Result, refuse},
        progress::Progress,
    },
    numeric::spec::{Curve, UNBOUNDED},
};

/// The most terms that a model may have, beside its intercept.
pub const MAX_TERMS: usize = 1024;

/// Many independent least-squares problems that share their columns. Nothing is copied.
///
/// The rows of each group lie together. A row is left out of a fit where a term, the fit's target
/// or the weight is NaN or infinite, or the weight is zero. The same goes for an offset, and for trials.
///
/// ```
/// use manyfit::{Batch, Solver};
///
/// let x = [0.0, 1.0, 2.0, 3.0, 0.0, 1.0, 2.0];
/// let y = [1.0, 3.0, 2.0, 6.0, 5.0, 4.5, 3.0];
/// let batch = Batch::new(&x, &y)?.groups([4, 3])?;
/// let fits = Solver::default().fit(&batch)?;
/// assert!((fits.get(0, 0).estimates()[1] - 1.4).abs() < 1e-12);
/// assert!((fits.get(1, 0).estimates()[1] + 1.0).abs() < 1e-12);
/// # Ok::<(), manyfit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Batch<'a> {
    pub(crate) terms: Columns<'a>,
    pub(crate) targets: Columns<'a>,
    pub(crate) weights: Option<Columns<'a>>,
    /// A column of weights for each target, which multiply the rows' own.
    pub(crate) target_weights: Option<Columns<'a>>,
    /// Group `g` has rows `offsets[g]..offsets[g + 1]`.
    pub(crate) offsets: Arc<[usize]>,
    pub(crate) intercept: bool,
    /// One or two columns of cluster codes.
    pub(crate) clusters: Option<Columns<'a>>,
    /// For a family: what is added to each linear predictor, and each target's trials.
    pub(crate) offset: Option<Columns<'a>>,
    pub(crate) trials: Option<Columns<'a>>,
    /// For a family: each target's coefficients, from which its steps start in every group.
    pub(crate) start: Option<&'a [f64]>,
    /// For a penalised fit: each term's least and greatest slope. Empty if none has a bound.
    pub(crate) bounds: Arc<[[f64; 2]]>,
    /// For cross-validation: the strengths to choose from. Empty for a grid that is scaled to each fit.
    pub(crate) strengths: Arc<[f64]>,
    /// The function of the terms that is fitted, if the model is not linear in them.
    pub(crate) curve: Option<Curve>,
    /// The columns that a curve's starts refer to. A group's first finite value counts.
    pub(crate) start_columns: Option<Columns<'a>>,
    pub(crate) effects: Option<Effects<'a>>,
    pub(crate) instruments: Option<Instruments<'a>>,
    pub(crate) random: Vec<RandomTerm<'a>>,
    pub(crate) progress: Progress,
}

impl<'a> Batch<'a> {
    /// One group, in which each of `targets` is fitted on an intercept and `terms`.
    pub fn new(terms: impl Into<Columns<'a>>, targets: impl Into<Columns<'a>>) -> Result<Self> {
        let (terms, targets) = (terms.into(), targets.into());
        if terms.width() > MAX_TERMS {
            refuse!("the model has {} terms, and the limit is {MAX_TERMS}", terms.width());
        }
        let Some(first) = [&targets, &terms].into_iter().find(|columns| columns.width() > 0) else {
            refuse!("a batch needs at least one column");
        };
        let rows = first.0.rows(0);
        check_rows("term", &terms, rows)?;
        check_rows("target", &targets, rows)?;
        Ok(Self {
            terms,
            targets,
            weights: None,
            target_weights: None,
            offsets: [0, rows].into(),
            intercept: true,
            clusters: None,
            offset: None,
            trials: None,
            start: None,
            bounds: Arc::default(),
            strengths: Arc::default(),
            curve: None,
            start_columns: None,
            effects: None,
            instruments: None,
            random: Vec::new(),
            progress: Progress::default(),
        })
    }

    /// Cuts the rows into consecutive groups of these lengths.
    pub fn groups(mut self, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut end = 0_usize;
        let ends = lengths.into_iter().map(|length| {
            end = end.saturating_add(length);
            end
        });
        let offsets: Arc<[usize]> = std::iter::once(0).chain(ends).collect();
        if end != self.rows() {
            refuse!("the groups hold {end} rows, but the columns have {}", self.rows());
        }
        self.offsets = offsets;
        Ok(self)
    }

    /// Gives each row a precision weight, as in R's `lm`.
    pub fn weights(mut self, weights: impl Into<Columns<'a>>) -> Result<Self> {
        self.weights = Some(self.per_row("weight", weights.into(), 1)?);
        Ok(self)
    }

    /// Gives each value of each target a precision weight of its own, in a column for each target. They multiply any
    /// [weights](Self::weights) of the rows. Such targets share no XᵀX.
    ///
    /// ```
    /// use manyfit::{Batch, Columns, Solver};
    ///
    /// let (y, first, second) = ([1.0, 2.0, 6.0], [1.0, 1.0, 1.0], [1.0, 3.0, 0.0]);
    /// let batch = Batch::new(Columns::none(), [&y[..], &y])?.target_weights([&first[..], &second])?;
    /// assert_eq!(Solver::default().fit(&batch)?.estimates(), [3.0, 1.75]);
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn target_weights(mut self, weights: impl Into<Columns<'a>>) -> Result<Self> {
        self.target_weights = Some(self.per_row("target weight", weights.into(), self.targets.width())?);
        Ok(self)
    }

    /// For a [`Glm`](crate::Glm), adds a known amount to each row's linear predictor, such as the log of an exposure.
    pub fn offset(mut self, offset: impl Into<Columns<'a>>) -> Result<Self> {
        self.offset = Some(self.per_row("offset", offset.into(), 1)?);
        Ok(self)
    }

    /// For a binomial [`Glm`](crate::Glm), gives the trials of which each target is the share of successes: a
    /// column for each target. With only one target, weights can serve as well.
    pub fn trials(mut self, trials: impl Into<Columns<'a>>) -> Result<Self> {
        self.trials = Some(self.per_row("trial", trials.into(), self.targets.width())?);
        Ok(self)
    }

    /// For a [`Glm`](crate::Glm), gives the coefficients from which the steps start in every group, for one
    /// target after another. A good guess saves steps, and a bad one changes no answer.
    pub fn starting_at(mut self, coefficients: &'a [f64]) -> Self {
        self.start = Some(coefficients);
        self
    }

    /// Keeps one term's slope from `lower` to `upper`, either of which may be infinite. It needs a
    /// [penalised](crate::Spec::penalised) fit, whose penalty may be [none](crate::Penalty::none).
    ///
    /// ```
    /// use manyfit::{Batch, Penalty, Solver, Spec};
    ///
    /// let batch = Batch::new(&[0.0, 1.0, 2.0], &[1.0, 3.0, 8.0])?.bounded(0, f64::NEG_INFINITY, 2.0)?;
    /// let fits = Solver::default().fit_with(&batch, &Spec::penalised(Penalty::none())?)?;
    /// assert_eq!(fits.estimates(), [2.0, 2.0]);
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn bounded(self, term: usize, lower: f64, upper: f64) -> Result<Self> {
        if term >= self.terms.width() {
            refuse!("there is no term {term} to bound: the batch has {}, numbered from 0", self.terms.width());
        } else if !(lower <= upper && lower < f64::INFINITY && upper > f64::NEG_INFINITY) {
            refuse!("no slope lies within the bounds {lower} to {upper}");
        }
        let of_term =
            |own| if own == term { [lower, upper] } else { self.bounds.get(own).copied().unwrap_or(UNBOUNDED) };
        Ok(Self { bounds: (0..self.terms.width()).map(of_term).collect(), ..self })
    }

    /// Gives [cross-validation](crate::Spec::cross_validated) the strengths to choose from.
    pub fn strengths(self, strengths: &[f64]) -> Result<Self> {
        if strengths.is_empty() || !strengths.iter().all(|strength| *strength > 0.0 && strength.is_finite()) {
            refuse!("the strengths to choose from must be finite and above zero, and there must be some");
        }
        Ok(Self { strengths: strengths.into(), ..self })
    }

    /// Fits this function of the terms, with [`Spec::curve`](crate::Spec::curve). The coefficients are its parameters.
    pub fn curve(self, curve: &Curve) -> Result<Self> {
        if self.terms.width() != curve.variables {
            refuse!("the curve has {} variables, but the batch has {} terms", curve.variables, self.terms.width());
        }
        Ok(Self { curve: Some(curve.clone()), intercept: false, ..self })
    }

    fn per_row(&self, role: &str, columns: Columns<'a>, width: usize) -> Result<Columns<'a>> {
        if columns.width() != width {
            let wanted = if width == 1 { "one column".to_owned() } else { format!("{width} columns") };
            refuse!("the {role}s must be {wanted}, not {}", columns.width());
        }
        check_rows(role, &columns, self.rows()).map(|()| columns)
    }

    /// Adds no intercept. A constant column among the terms keeps the same digits as one.
    pub fn without_intercept(mut self) -> Self {
        self.intercept = false;
        self
    }

    /// Counts finished fits in `progress`, and stops if that is cancelled.
    pub fn watched(mut self, progress: &Progress) -> Self {
        self.progress = progress.clone();
        self
    }

    /// The same groups, terms and weights with other targets.
    pub fn targets(mut self, targets: impl Into<Columns<'a>>) -> Result<Self> {
        self.targets = targets.into();
        check_rows("target", &self.targets, self.rows())?;
        Ok(self.without_unclustered_rows())
    }

    /// The first `rows` rows, the last group cut short.
    pub(crate) fn head(&self, rows: usize) -> Self {
        let starts = self.offsets.iter().copied().take_while(|&start| start < rows);
        Self { offsets: starts.chain([rows]).collect(), progress: Progress::default(), ..self.clone() }
    }

    pub(crate) fn rows(&self) -> usize {
        self.offsets[self.group_count()]
    }

    pub(crate) fn group_count(&self) -> usize {
        self.offsets.len() - 1
    }

    pub(crate) fn rows_of(&self, group: usize) -> Range<usize> {
        self.offsets[group]..self.offsets[group + 1]
    }

    /// The number of coefficients in each fit.
    pub(crate) fn coefficients(&self) -> usize {
        self.curve.as_ref().map_or(self.terms.width() + usize::from(self.intercept), Curve::parameters)
    }
}

fn check_rows(role: &str, columns: &Columns<'_>, rows: usize) -> Result<()> {
    for column in 0..columns.width() {
        let length = columns.0.rows(column);
        if length != rows {
            refuse!("{role} column {column} has {length} rows, but the batch has {rows}");
        }
    }
    Ok(())
}

/// Cuts `rows` into consecutive ranges of at most `length`. No rows give one empty range.
pub(crate) fn segments(rows: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let mut next = Some(rows.start);
    std::iter::from_fn(move || {
        let start = next?;
        let end = rows.end.min(start + length);
        next = (end < rows.end).then_some(end);
        Some(start..end)
    })
}
