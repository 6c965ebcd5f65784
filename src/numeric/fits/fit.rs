//! One fit and the figures that follow from it, as R's `lm` defines them.

use super::{
    Caution, Covariance, Extra, Figures, Fits, Inference, LinearPredictor, Route, Satterthwaite, Status, UNKNOWN,
};
use crate::base::{distributions::f_tail, error::Result};

/// One target's fit in one group.
///
/// A figure that only some models have, such as [`Self::theta`], is an `Option`. It is `None` for the other models, and
/// for a fit that failed. Any other figure is NaN where it cannot be known.
#[derive(Clone, Copy)]
pub struct Fit<'a> {
    pub(super) fits: &'a Fits,
    pub(super) index: usize,
}

impl std::fmt::Debug for Fit<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Fit({:?} ± {:?}, n = {}, {}, {:?})",
            self.estimates(),
            self.std_errors(),
            self.n(),
            self.status().name(),
            self.route()
        )
    }
}

impl<'a> Fit<'a> {
    /// This fit's stretch of a column that has a value for each coefficient.
    #[inline]
    pub(crate) fn share(&self, column: &'a [f64]) -> &'a [f64] {
        self.stretch(column, self.fits.lengths.width)
    }

    #[inline]
    fn stretch(&self, column: &'a [f64], length: usize) -> &'a [f64] {
        &column[self.index * length..][..length]
    }

    /// The figures that the estimator names, in that order.
    #[inline]
    pub(crate) fn named_figures(&self) -> &'a [f64] {
        self.stretch(&self.fits.figures, self.fits.lengths.figures)
    }

    /// What [`Self::line`] and [`Self::covariance`] read.
    #[inline]
    pub(crate) fn details(&self) -> [&'a [f64]; 2] {
        let Fits { lines, covariances, lengths, .. } = self.fits;
        [self.stretch(lines, lengths.line), self.stretch(covariances, lengths.covariance)]
    }

    /// `None` without estimates, or if the spec's depth did not keep it.
    #[inline]
    pub(crate) fn line(&self) -> Option<LinearPredictor<'a>> {
        let [values, _] = self.details();
        (self.status().has_estimates() && !values.is_empty()).then(|| LinearPredictor::new(values, self.estimates()))
    }

    /// Whether it has figures such as `rss`: with estimates, or for the best curve that was found without them.
    #[inline]
    pub(crate) fn is_described(&self) -> bool {
        self.status().has_estimates() || (self.status() == Status::NotIdentified && self.fits.spec.is_curve())
    }

    /// The parameters of the best curve found. Where they are no estimates, they take the place of the line's centre.
    #[inline]
    pub(crate) fn best_curve(&self) -> Option<&'a [f64]> {
        let stored = || self.details()[0].get(2..).filter(|_| self.is_described());
        if self.status().has_estimates() { Some(self.estimates()) } else { stored() }
    }

    /// `None` without estimates, or if the spec's depth did not keep it.
    #[inline]
    pub(crate) fn covariance(&self) -> Option<Covariance<'a>> {
        let [_, values] = self.details();
        (self.status().has_estimates() && values.len() > 1).then(|| Covariance::new(values, self.fits.lengths.width))
    }

    #[inline]
    pub(super) fn own_freedoms(&self) -> &'a [f64] {
        self.stretch(&self.fits.freedoms, self.fits.lengths.freedoms)
    }

    /// Under CR2 errors, what gives a combination of the coefficients its degrees of freedom.
    pub(crate) fn satterthwaite(&self) -> Option<&'a Satterthwaite> {
        self.fits.satterthwaites.get(self.index)?.as_deref()
    }

    /// Why its tests may reject too often, as far as the fit itself shows.
    #[inline]
    pub(crate) fn caution(&self) -> Caution {
        if self.status().has_estimates() { self.fits.cautions[self.index] } else { Caution::None }
    }

    /// Its absorbed effects, which it keeps with its line.
    #[inline]
    pub(crate) fn absorbed(&self) -> Option<&'a super::Absorbed> {
        self.fits.absorbed.get(self.index)?.as_ref().filter(|_| self.status().has_estimates())
    }

    #[inline]
    pub(super) fn summary(&self) -> &'a Figures {
        &self.fits.summaries[self.index]
    }

    #[inline]
    pub(super) fn extra(&self) -> Option<&'a Extra> {
        self.fits.extras.get(self.index)
    }

    /// The intercept, if there is one, then the coefficient of each term.
    #[inline]
    pub fn estimates(&self) -> &'a [f64] {
        self.share(&self.fits.estimates)
    }

    /// The standard errors of [`Self::estimates`].
    #[inline]
    pub fn std_errors(&self) -> &'a [f64] {
        self.share(&self.fits.std_errors)
    }

    /// The two-sided p-value of each estimate's t test of zero. [`Inference`] is faster for many fits.
    pub fn p_values(&self) -> Vec<f64> {
        Inference::of_first([*self].into_iter(), 0.5, |fit| fit.estimates().len()).p_values
    }

    /// The lower and upper end of each estimate's interval with the confidence `level`, such as 0.95.
    pub fn intervals(&self, level: f64) -> Result<Vec<(f64, f64)>> {
        let Inference { conf_low, conf_high, .. } = Inference::of([*self].into_iter(), level)?;
        Ok(conf_low.into_iter().zip(conf_high).collect())
    }

    /// What became of the fit.
    pub fn status(&self) -> Status {
        self.summary().status
    }

    /// The status of one coefficient. It is the fit's, unless only some of the terms have a robust error.
    #[inline]
    pub fn term_status(&self, term: usize) -> Status {
        match self.status() {
            Status::NoErrors | Status::IllConditioned
                if self.fits.spec.is_robust()
                    && self.std_errors().get(term).is_some_and(|error| error.is_nan())
                    && !self.estimates()[term].is_nan() =>
            {
                Status::NoErrors
            }
            Status::NoErrors if self.std_errors().iter().all(|error| error.is_nan()) => Status::NoErrors,
            _ => self.status_with_error(),
        }
    }

    /// The status of an estimate or a test that has an error, whatever the fit's other terms lack.
    #[inline]
    pub(crate) fn status_with_error(&self) -> Status {
        match self.status() {
            Status::NoErrors if self.is_collinear() => Status::Collinear,
            Status::NoErrors => Status::Ok,
            status => status,
        }
    }

    /// Whether every term has an estimate.
    pub fn is_full_rank(&self) -> bool {
        self.status().has_estimates() && !self.is_collinear()
    }

    /// Where the answer came from.
    pub fn route(&self) -> Route {
        self.summary().route
    }

    /// The number of usable rows.
    pub fn n(&self) -> usize {
        self.summary().count
    }

    /// The number of coefficients that were estimated, if there is a fit.
    pub fn rank(&self) -> Option<usize> {
        self.is_described().then_some(self.summary().rank.into())
    }

    /// The residual degrees of freedom, if there is a least-squares fit.
    pub fn df_resid(&self) -> Option<usize> {
        let Figures { count, used_df, .. } = *self.summary();
        (self.is_described() && used_df != UNKNOWN).then(|| count - used_df as usize)
    }

    /// The model's degrees of freedom: its rank without the intercept. A curve too is compared with a constant.
    pub fn df_model(&self) -> Option<usize> {
        Some(self.rank()?.saturating_sub(usize::from(self.fits.intercept || self.fits.spec.is_curve())))
    }

    /// An estimate, within a factor of the number of terms, of the condition number of the design
    /// with its columns centred (if there is an intercept) and scaled to unit length.
    pub fn condition(&self) -> f64 {
        self.summary().condition
    }

    /// The weighted residual sum of squares.
    pub fn rss(&self) -> f64 {
        self.summary().residual.powi(2)
    }

    /// The residual standard error.
    pub fn sigma(&self) -> f64 {
        self.summary().residual / real(self.df_resid()).sqrt()
    }

    /// R squared; uncentred without an intercept.
    pub fn r_squared(&self) -> f64 {
        match self.df_model() {
            _ if self.fits.spec.is_projected || self.fits.spec.is_curve() || self.fits.spec.is_mixed() => {
                self.figure("r_squared").unwrap_or(f64::NAN)
            }
            Some(0) if !self.summary().residual.is_nan() => 0.0,
            _ => {
                let ratio = self.summary().residual / self.summary().explained;
                1.0 / (1.0 + ratio * ratio.abs())
            }
        }
    }

    /// R squared, adjusted for the number of terms.
    pub fn adj_r_squared(&self) -> f64 {
        let df_total = real(self.df_model()) + real(self.df_resid());
        self.figure("adj_r_squared")
            .unwrap_or_else(|| 1.0 - (1.0 - self.r_squared()) * (df_total / real(self.df_resid())))
    }

    /// The R squared of least squares or a penalised fit, after the absorbed effects are taken from the target.
    pub fn within_r_squared(&self) -> Option<f64> {
        self.known_figure("within_r_squared")
    }

    /// Cragg and Donald's statistic of the instruments' strength, which for one instrumented term is the classical F.
    pub fn first_stage_f(&self) -> Option<f64> {
        self.known_figure("first_stage_f")
    }

    /// The smallest number of clusters in any direction, if the errors are clustered.
    pub fn clusters(&self) -> Option<usize> {
        self.extra()?.clusters.checked_sub(1)
    }

    /// The degrees of freedom of tests and intervals: the residual ones, or the clusters less one.
    #[inline]
    pub fn df_tests(&self) -> Option<usize> {
        let df = self.df_resid()?;
        Some(self.clusters().map_or(df, |clusters| clusters - 1))
    }

    /// The degrees of freedom of one coefficient's test. They are the fit's [own](Self::freedom), except under CR2 errors
    /// and in a mixed model.
    #[inline]
    pub fn term_freedom(&self, term: usize) -> f64 {
        match self.fits.spec.has_term_freedoms() {
            true if self.std_errors().get(term).is_some_and(|error| *error > 0.0) => self.own_freedoms()[term],
            _ => self.freedom(),
        }
    }

    /// The degrees of freedom that its tests go by: infinite for z tests, and NaN where there are no tests. They are
    /// also NaN under CR2 errors and in a mixed model, where each [term has its own](Self::term_freedom).
    #[inline]
    pub fn freedom(&self) -> f64 {
        let df = match (self.df_tests(), self.fits.prior) {
            _ if self.fits.spec.has_term_freedoms() => f64::NAN,
            (Some(_), _) if self.fits.lengths.freedoms == 1 => self.own_freedoms()[0],
            (Some(_), _) if self.clusters().is_none() && self.fits.declaration.has_z_tests => f64::INFINITY,
            (Some(df), Some(prior)) => prior.freedom(df as f64),
            (df, _) => real(df),
        };
        if df > 0.0 { df } else { f64::NAN }
    }

    /// The F statistic against the model with only the intercept, or with nothing. With robust
    /// errors it is the Wald statistic.
    pub fn f_statistic(&self) -> f64 {
        if let Some(own) = self.figure("f_statistic") {
            return finite(own);
        }
        let ratio = (self.summary().explained / self.summary().residual).powi(2);
        let wald = self.extra().filter(|_| self.fits.spec.is_robust()).map(|extra| extra.wald);
        // A moderated fit keeps its covariance, whose scale is the moderated sigma.
        let moderated = self.covariance().filter(|_| self.fits.prior.is_some() || self.fits.spec.is_voom());
        let moderated = moderated.map(|own| (self.summary().explained / own.scale).powi(2) / real(self.df_model()));
        finite(wald.or(moderated).unwrap_or(ratio * real(self.df_resid()) / real(self.df_model())))
    }

    /// The p-value of [`Self::f_statistic`].
    pub fn f_p_value(&self) -> f64 {
        f_tail(self.f_statistic(), real(self.df_model()), self.freedom())
    }

    pub(crate) fn family(&self) -> Option<crate::numeric::spec::Glm> {
        self.fits.spec.family()
    }

    fn known_figure(&self, name: &str) -> Option<f64> {
        self.figure(name).filter(|value| !value.is_nan())
    }

    /// The stored figure of this name, if the estimator declares one. It is NaN without estimates.
    pub(crate) fn figure(&self, name: &str) -> Option<f64> {
        let index = self.fits.declaration.figures.iter().position(|known| *known == name)?;
        Some(if self.is_described() { self.named_figures()[index] } else { f64::NAN })
    }

    /// A family's deviance.
    pub fn deviance(&self) -> Option<f64> {
        self.known_figure("deviance")
    }

    /// A family's deviance with only the intercept, if there is one, and the offset.
    pub fn null_deviance(&self) -> Option<f64> {
        self.known_figure("null_deviance")
    }

    /// A family's dispersion: 1, or Pearson's where it is estimated.
    pub fn dispersion(&self) -> Option<f64> {
        self.known_figure("dispersion")
    }

    /// The negative binomial's θ, which is infinite where the counts vary no more than Poisson's.
    ///
    /// ```
    /// use manyfit::{Batch, Columns, Errors, Family, Glm, Solver, Spec};
    ///
    /// let (batch, solver) = (Batch::new(Columns::none(), &[0.0, 1.0, 0.0, 9.0, 2.0, 14.0])?, Solver::default());
    /// let spec = Spec::glm(Glm::new(Family::NegativeBinomial), Errors::Classical)?;
    /// assert!(solver.fit_with(&batch, &spec)?.get(0, 0).theta().is_some_and(|theta| theta < 1.0));
    /// assert_eq!(solver.fit(&batch)?.get(0, 0).theta(), None);
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn theta(&self) -> Option<f64> {
        self.known_figure("theta")
    }

    /// The strength that [cross-validation](crate::Spec::cross_validated) chose.
    pub fn penalty(&self) -> Option<f64> {
        self.known_figure("penalty")
    }

    /// The held-out squared errors or deviance at the [chosen strength](Self::penalty), over the sum of the weights.
    pub fn cv_error(&self) -> Option<f64> {
        self.known_figure("cv_error")
    }

    /// An M-estimate's scale: the median size of its weighted residuals, over 0.6745.
    pub fn scale(&self) -> Option<f64> {
        self.known_figure("scale")
    }

    /// What a quantile fit minimises: the weighted sum of q·r over the residuals above zero, and (q-1)·r over the rest.
    pub fn objective(&self) -> Option<f64> {
        self.known_figure("objective")
    }

    /// The number of steps of a family, an M-estimate, a quantile fit or a mixed model.
    pub fn iterations(&self) -> Option<usize> {
        self.known_figure("iterations").map(|steps| steps as usize)
    }

    /// The log-likelihood: the family's, or else the Gaussian.
    pub fn log_likelihood(&self) -> f64 {
        if let Some(own) = self.figure("log_likelihood") {
            return own;
        }
        let n = real(self.df_resid().map(|_| self.n()));
        let log_weight = self.extra().map_or(0.0, |extra| extra.log_weight);
        finite(log_weight / 2.0 - n * (self.summary().residual.ln() + (1.0 + (std::f64::consts::TAU / n).ln()) / 2.0))
    }

    /// Akaike's criterion, which counts sigma, a gamma's dispersion or θ as a parameter.
    pub fn aic(&self) -> f64 {
        self.figure("aic").unwrap_or_else(|| 2.0 * (real(self.rank()) + 1.0 - self.log_likelihood()))
    }

    /// The Bayesian criterion, which counts sigma, a gamma's dispersion or θ as a parameter.
    pub fn bic(&self) -> f64 {
        self.figure("bic")
            .unwrap_or_else(|| (self.n() as f64).ln() * (real(self.rank()) + 1.0) - 2.0 * self.log_likelihood())
    }
}

fn real(count: Option<usize>) -> f64 {
    count.map_or(f64::NAN, |count| count as f64)
}

fn finite(value: f64) -> f64 {
    if value.is_finite() { value } else { f64::NAN }
}
