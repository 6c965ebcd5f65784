//! A fit as plain figures, from which it can be made again.

use super::{Extra, Figures, Fit, Fits, Prior, Route, Status, UNKNOWN};

/// All that a fit holds.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub status: Status,
    pub route: Route,
    pub n: usize,
    pub rank: Option<usize>,
    pub df_resid: Option<usize>,
    pub clusters: Option<usize>,
    /// In the order of [`Self::FIGURES`].
    pub figures: [f64; 5],
    /// In the order of [`Self::LISTS`].
    pub lists: [&'a [f64]; 5],
    /// Empty unless the degrees of freedom of its tests are estimated.
    pub freedoms: &'a [f64],
}

impl Record<'_> {
    pub const FIGURES: [&'static str; 5] = ["residual_length", "explained_length", "condition", "log_weight", "wald"];
    pub const LISTS: [&'static str; 5] = ["estimates", "std_errors", "figures", "line", "covariance"];
}

impl Status {
    /// The one with this [name](Self::name).
    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|status| status.name() == name)
    }
}

impl<'a> Fit<'a> {
    pub(crate) fn record(&self) -> Record<'a> {
        let Figures { count: n, residual, explained, condition, status, route, .. } = *self.summary();
        let (log_weight, wald) = self.extra().map_or((0.0, f64::NAN), |extra| (extra.log_weight, extra.wald));
        let [line, covariance] = self.details();
        Record {
            status,
            route,
            n,
            rank: self.rank(),
            df_resid: self.df_resid(),
            clusters: self.clusters(),
            figures: [residual, explained, condition, log_weight, wald],
            lists: [self.estimates(), self.std_errors(), self.named_figures(), line, covariance],
            freedoms: self.own_freedoms(),
        }
    }
}

impl Fits {
    /// Makes a fit again. `None` if the record is not of such a fit as these are.
    pub(crate) fn restore(&mut self, group: usize, target: usize, record: &Record<'_>) -> Option<()> {
        let (index, lengths) = (group * self.targets + target, self.lengths);
        let columns = [
            &mut self.estimates,
            &mut self.std_errors,
            &mut self.figures,
            &mut self.lines,
            &mut self.covariances,
            &mut self.freedoms,
        ];
        let lengths =
            [lengths.width, lengths.width, lengths.figures, lengths.line, lengths.covariance, lengths.freedoms];
        let Record { status, route, n: count, figures: [residual, explained, condition, log_weight, wald], .. } =
            *record;
        let is_described = status.has_estimates() || (status == Status::NotIdentified && self.spec.is_curve());
        for ((column, length), list) in
            columns.into_iter().zip(lengths).zip(record.lists.into_iter().chain([record.freedoms]))
        {
            let out = &mut column[index * length..][..length];
            match is_described {
                true => out.copy_from_slice(Some(list).filter(|list| list.len() == length)?),
                false => out.fill(f64::NAN),
            }
        }
        let used_df = record.df_resid.map_or(Some(UNKNOWN), |df| count.checked_sub(df)?.try_into().ok())?;
        let rank = record.rank.unwrap_or(0).try_into().ok()?;
        (!status.has_estimates() || (rank >= u16::from(self.intercept) && record.clusters != Some(0))).then_some(())?;
        self.summaries[index] = Figures { count, residual, explained, condition, used_df, rank, status, route };
        if let Some(extra) = self.extras.get_mut(index) {
            *extra = Extra { log_weight, wald, clusters: record.clusters.map_or(0, |clusters| clusters + 1) };
        }
        Some(())
    }

    /// Copies a fit from others that have the same spec and columns.
    pub(crate) fn copy_fit(&mut self, group: usize, target: usize, Fit { fits: from, index }: Fit<'_>) {
        fn copy<T: Clone>(to: &mut [T], from: &[T], [to_index, from_index, length]: [usize; 3]) {
            if !to.is_empty() {
                to[to_index * length..][..length].clone_from_slice(&from[from_index * length..][..length]);
            }
        }
        let (lengths, to_index) = (self.lengths, group * self.targets + target);
        let at = |length: usize| [to_index, index, length];
        copy(&mut self.estimates, &from.estimates, at(lengths.width));
        copy(&mut self.std_errors, &from.std_errors, at(lengths.width));
        copy(&mut self.sensitivities, &from.sensitivities, at(lengths.width));
        copy(&mut self.summaries, &from.summaries, at(1));
        copy(&mut self.extras, &from.extras, at(1));
        copy(&mut self.figures, &from.figures, at(lengths.figures));
        copy(&mut self.lines, &from.lines, at(lengths.line));
        copy(&mut self.covariances, &from.covariances, at(lengths.covariance));
        copy(&mut self.freedoms, &from.freedoms, at(lengths.freedoms));
        copy(&mut self.satterthwaites, &from.satterthwaites, at(1));
        copy(&mut self.random, &from.random, at(1));
        copy(&mut self.cautions, &from.cautions, at(1));
    }

    /// Says that the errors of restored fits are moderated already.
    pub(crate) fn with_prior(self, prior: Option<Prior>) -> Self {
        Self { prior, ..self }
    }
}
