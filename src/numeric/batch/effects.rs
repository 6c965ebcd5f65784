//! A batch's absorbed effects and instruments.

use super::{Batch, Columns, MAX_TERMS, Slices, check_rows};
use crate::base::error::{Result, refuse};

#[derive(Clone, Debug)]
pub(crate) struct Effects<'a> {
    /// A column for each category of one effect after another.
    pub codes: Columns<'a>,
    /// The number of categories that each effect combines.
    pub widths: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Instruments<'a> {
    /// The places of the instrumented terms.
    pub terms: Vec<usize>,
    pub columns: Columns<'a>,
}

impl<'a> Batch<'a> {
    /// Gives each level of each of these categories a coefficient that is not listed, in place of the intercept.
    /// Equal numbers are one level within a group, and `u32::MAX` is a missing one. Rows that are alone in a level
    /// are left out.
    ///
    /// ```
    /// use manyfit::{Batch, Solver};
    ///
    /// let (x, y) = ([0.0, 1.0, 2.0, 0.0, 1.0, 2.0], [1.0, 3.0, 4.0, 10.0, 12.0, 15.0]);
    /// let fits = Solver::default().fit(&Batch::new(&x, &y)?.absorbing(&[&[7, 7, 7, 9, 9, 9]])?)?;
    /// assert!((fits.get(0, 0).estimates()[0] - 2.0).abs() < 1e-12);
    /// assert_eq!(fits.get(0, 0).df_resid(), Some(3));
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn absorbing(mut self, effects: &[&'a [u32]]) -> Result<Self> {
        let codes = Columns::new(Slices::new(effects.to_vec()));
        check_rows("effect", &codes, self.rows())?;
        self.intercept &= effects.is_empty();
        self.effects = (!effects.is_empty()).then(|| Effects { codes, widths: vec![1; effects.len()] });
        Ok(self)
    }

    /// Asks for two-stage least squares, in which the `terms` at these places have `instruments`. The other terms
    /// are their own.
    ///
    /// ```
    /// use manyfit::{Batch, Solver};
    ///
    /// let (price, units, tax) = ([1.0, 3.0, 3.0, 5.0], [9.0, 8.0, 4.0, 5.0], [0.0, 0.0, 1.0, 1.0]);
    /// let fits = Solver::default().fit(&Batch::new(&price, &units)?.instrumenting(&[0], &tax)?)?;
    /// assert!((fits.get(0, 0).estimates()[1] + 2.0).abs() < 1e-12);
    /// assert!((fits.get(0, 0).first_stage_f().unwrap() - 2.0).abs() < 1e-12);
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn instrumenting(mut self, terms: &[usize], instruments: impl Into<Columns<'a>>) -> Result<Self> {
        let (columns, width) = (instruments.into(), self.terms.width());
        let places: Vec<usize> = (0..width).filter(|term| terms.contains(term)).collect();
        check_rows("instrument", &columns, self.rows())?;
        if places.len() < terms.len().max(1) {
            refuse!("the instrumented terms must be one or more distinct places below {width}, not {terms:?}");
        } else if columns.width() < terms.len() {
            refuse!("{} instrumented terms need as many instruments, not {}", terms.len(), columns.width());
        } else if width - terms.len() + columns.width() > MAX_TERMS {
            refuse!("the first stage has more than {MAX_TERMS} terms, which is the limit");
        }
        self.instruments = Some(Instruments { terms: places, columns });
        Ok(self)
    }

    /// Whether it has effects or instruments, and so is fitted on projected columns.
    pub(crate) fn is_projected(&self) -> bool {
        self.effects.is_some() || self.instruments.is_some()
    }
}
