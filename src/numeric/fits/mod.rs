//! The results of a batch, held by column.

mod caution;
mod declaration;
mod dependences;
mod detail;
mod effects;
mod feature;
mod fit;
mod inference;
mod moderation;
mod output;
mod random;
mod record;
mod satterthwaite;
mod status;

use std::sync::Arc;

use bytemuck::Zeroable;
pub(crate) use caution::Caution;
pub(crate) use declaration::{Declaration, FitStatistic, RowDiagnosis, WorkingMemory};
pub(crate) use dependences::Dependences;
pub(crate) use detail::{Covariance, LinearPredictor};
pub(crate) use effects::{Absorbed, ESTIMABLE_TOLERANCE, FittedLevels};
pub(crate) use feature::Feature;
pub use fit::Fit;
pub use inference::Inference;
pub(crate) use inference::{Estimate, Students};
pub use moderation::Prior;
use nalgebra::DMatrixView;
pub(crate) use output::{Outcome, OutputBlock, Slot};
pub(crate) use random::{RandomFit, VarianceGradients};
pub(crate) use record::Record;
pub(crate) use satterthwaite::Satterthwaite;
pub use status::{Route, Status};

use crate::numeric::{
    batch::Batch,
    spec::{Depth, Errors, Spec},
};

/// Stands for the degrees of freedom that a fit uses, where it has no such number.
const UNKNOWN: u32 = u32::MAX;

/// The figures of one fit that do not belong to a term.
#[derive(Clone, Copy, Debug, Zeroable)]
pub(crate) struct Figures {
    pub count: usize,
    /// The lengths of the weighted residuals and of the fitted values (centred if there is an
    /// intercept). Their squares could overflow. The second is negative where bounds make a fit worse than a constant.
    pub residual: f64,
    pub explained: f64,
    pub condition: f64,
    /// The degrees of freedom that the fit takes from its rows, or [`UNKNOWN`].
    pub used_df: u32,
    pub rank: u16,
    pub status: Status,
    pub route: Route,
}

/// The figures that only weights or robust errors bring.
#[derive(Clone, Copy, Debug, Zeroable)]
pub(crate) struct Extra {
    pub log_weight: f64,
    pub wald: f64,
    /// One more than the number of clusters; zero without clustering.
    pub clusters: usize,
}

/// One fit for each group and target of a [`Batch`]. What cannot be known is NaN.
#[derive(Clone, Debug)]
pub struct Fits {
    groups: usize,
    targets: usize,
    lengths: Lengths,
    intercept: bool,
    pub(crate) spec: Spec,
    pub(crate) declaration: Declaration,
    estimates: Vec<f64>,
    std_errors: Vec<f64>,
    /// How far each estimate would move if the centred target moved by its own length. Only the
    /// reference writes them, and only if there is room.
    pub(crate) sensitivities: Vec<f64>,
    summaries: Vec<Figures>,
    /// Empty without weights or robust errors.
    extras: Vec<Extra>,
    /// The figures that the estimator names.
    figures: Vec<f64>,
    /// Both are empty unless the spec's depth asks for them.
    lines: Vec<f64>,
    covariances: Vec<f64>,
    /// Degrees of freedom that do not follow from a fit's counts: one for each coefficient under CR2 or in a mixed
    /// model, one for the fit under AR(1) errors or voom, and otherwise none.
    freedoms: Vec<f64>,
    /// Empty unless errors are CR2 and covariances are kept. A saved model has none.
    satterthwaites: Vec<Option<Arc<Satterthwaite>>>,
    cautions: Vec<Caution>,
    /// Empty unless there are absorbed effects, and lines are kept.
    pub(crate) absorbed: Vec<Option<Absorbed>>,
    /// Both are empty unless the model is mixed. The widths are the effects that each random term has in a level.
    pub(crate) random: Vec<Option<Box<RandomFit>>>,
    pub(crate) random_widths: Vec<usize>,
    /// If the errors are moderated.
    prior: Option<Prior>,
    pub(crate) warning: Option<String>,
}

/// The values that each fit has in the columns that hold several.
#[derive(Clone, Copy, Debug)]
struct Lengths {
    /// Coefficients.
    width: usize,
    figures: usize,
    line: usize,
    covariance: usize,
    freedoms: usize,
}

impl Fits {
    /// Fits whose output blocks only serve to cut a batch into pieces.
    pub(crate) fn placeholder(batch: &Batch<'_>) -> Self {
        let shape = [batch.group_count(), batch.targets.width(), batch.terms.width()];
        Self::declared(shape, batch.intercept, (&Spec::default(), Declaration::default()), false)
    }

    pub(crate) fn declared(
        [groups, targets, terms]: [usize; 3],
        intercept: bool,
        (spec, declaration): (&Spec, Declaration),
        weighted: bool,
    ) -> Self {
        let (width, figures) = (terms + usize::from(intercept), declaration.figures.len());
        let [line, covariance] = spec.depth.lengths(terms, width, spec.is_robust());
        let is_cr2 = spec.errors == Errors::Cr2;
        let freedoms = if spec.has_term_freedoms() { width } else { usize::from(spec.stores_freedom()) };
        Self {
            groups,
            targets,
            lengths: Lengths { width, figures, line, covariance, freedoms },
            freedoms: vec![0.0; groups * targets * freedoms],
            satterthwaites: vec![None; if is_cr2 && spec.depth == Depth::Covariance { groups * targets } else { 0 }],
            cautions: bytemuck::zeroed_vec(groups * targets),
            intercept,
            figures: vec![0.0; groups * targets * figures],
            lines: vec![0.0; groups * targets * line],
            covariances: vec![0.0; groups * targets * covariance],
            spec: *spec,
            declaration,
            estimates: vec![0.0; groups * targets * width],
            std_errors: vec![0.0; groups * targets * width],
            sensitivities: Vec::new(),
            summaries: bytemuck::zeroed_vec(groups * targets),
            extras: bytemuck::zeroed_vec(if spec.is_robust() || weighted { groups * targets } else { 0 }),
            absorbed: Vec::new(),
            random: vec![None; if spec.is_mixed() { groups * targets } else { 0 }],
            random_widths: Vec::new(),
            prior: None,
            warning: None,
        }
    }

    /// Makes room for the reference's sensitivities.
    pub(crate) fn with_sensitivities(self) -> Self {
        Self { sensitivities: vec![0.0; self.estimates.len()], ..self }
    }

    /// Numbers the same fits as so many groups and targets.
    pub(crate) fn reshape(&mut self, groups: usize, targets: usize) {
        (self.groups, self.targets) = (groups, targets);
    }

    pub(crate) fn are_of(&self, batch: &Batch<'_>) -> bool {
        (self.groups, self.targets, self.lengths.width)
            == (batch.group_count(), batch.targets.width(), batch.coefficients())
    }

    /// Gives a fit a status that only its caller can know. One without estimates keeps only its count of rows.
    pub(crate) fn overrule(&mut self, group: usize, target: usize, status: Status) {
        let index = group * self.targets + target;
        let figures = &mut self.summaries[index];
        figures.status = status;
        if !status.has_estimates() {
            [figures.residual, figures.explained, figures.condition] = [f64::NAN; 3];
            for column in [&mut self.estimates, &mut self.std_errors] {
                column[index * self.lengths.width..][..self.lengths.width].fill(f64::NAN);
            }
        }
    }

    /// The number of groups.
    pub fn groups(&self) -> usize {
        self.groups
    }

    /// The number of targets.
    pub fn targets(&self) -> usize {
        self.targets
    }

    /// The fit of one target in one group.
    ///
    /// # Panics
    /// If either is out of range, as with a slice.
    pub fn get(&self, group: usize, target: usize) -> Fit<'_> {
        assert!(target < self.targets, "target {target} of {}", self.targets);
        self.at(group * self.targets + target)
    }

    /// Every fit, by group and then by target.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Fit<'_>> + Clone {
        (0..self.summaries.len()).map(|index| self.at(index))
    }

    #[inline]
    pub(crate) fn at(&self, index: usize) -> Fit<'_> {
        Fit { fits: self, index }
    }

    /// A group's W = (XᵀX)⁻¹XᵀY: a row for each term, the intercept first, and a column for each target.
    ///
    /// # Panics
    /// If `group` is out of range.
    pub fn coefficients(&self, group: usize) -> DMatrixView<'_, f64> {
        let size = self.lengths.width * self.targets;
        DMatrixView::from_slice(&self.estimates[group * size..][..size], self.lengths.width, self.targets)
    }

    /// All estimates, by group, then target, then term.
    pub fn estimates(&self) -> &[f64] {
        &self.estimates
    }

    /// [`Self::estimates`] and [`Self::std_errors`], without a copy.
    pub fn into_columns(self) -> (Vec<f64>, Vec<f64>) {
        (self.estimates, self.std_errors)
    }

    /// All standard errors, in the order of [`Self::estimates`].
    pub fn std_errors(&self) -> &[f64] {
        &self.std_errors
    }

    /// Why [`Device::Auto`](crate::Device::Auto) gave up on a GPU and used the CPU, if it did.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }
}
