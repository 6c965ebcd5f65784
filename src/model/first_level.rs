//! For callers that partition a table themselves, such as Spark: the baseline that all partitions must use.

use arrow_array::ArrayRef;

use super::options::Options;
use crate::{
    base::error::Result,
    data::{
        input::{ColumnKind, Conventions, Marks, Role},
        labels::Collation,
    },
};

impl Options {
    /// The name of a category's first level, from a typed column that has them all.
    #[doc(hidden)]
    pub fn first_level_of(&self, column: &ArrayRef) -> Result<Option<String>> {
        let conventions = Conventions { decimal: None, dates: self.dates };
        let column = Marks::new(&self.na, conventions).blank(column, Role::Label, ColumnKind::Typed)?;
        let (all, mut codes) = self.spelled(Collation::new(ColumnKind::Typed, conventions).code(&[column]))?;
        Ok(all.compact(&mut codes, |code| !all.is_missing(code))?.names()?.into_iter().next())
    }
}
