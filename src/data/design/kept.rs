//! The input's columns that are listed beside its fitted values.

use arrow_array::ArrayRef;

use super::Plan;
use crate::{
    base::{
        error::{Error, Result},
        message::opt,
    },
    data::{
        formula::Names,
        groups::Groups,
        input::{Input, Need, Role, value_type},
        sizes::plain_bytes,
    },
};

/// Each with its name, in the pieces that the table came in.
#[derive(Default)]
pub(crate) struct KeptColumns(Vec<(String, Vec<ArrayRef>)>);

impl Plan {
    /// Adds the `wanted` columns, read as typed, except those that the results list anyway. This changes no fit, nor
    /// what `.` stands for.
    pub fn keeping(mut self, wanted: &[String], input: &Input) -> Result<Self> {
        let names = (!wanted.is_empty()).then(|| Names::new(&input.names));
        for (name, names) in wanted.iter().zip(names.iter().cycle()) {
            let column = names.find(name).map_err(|why| Error::Input(why).about(opt("keep")))?;
            let order = self.order.iter().filter(|_| self.roles.windowed);
            if self.keys.iter().chain(order).chain(&self.kept).all(|&need| self.needs[need].column != column) {
                self.kept.push(self.needs.len());
                self.needs.push(Need { column, role: Role::Key });
                self.names.push(input.names[column].trim().to_owned());
                self.kinds.push(input.kind(column));
            }
        }
        Ok(self)
    }
}

impl KeptColumns {
    /// Moves the kept columns out of `columns`.
    pub(super) fn new(plan: &Plan, columns: &mut [Vec<ArrayRef>]) -> Result<Self> {
        let own = |&need: &usize| {
            let pieces =
                std::mem::take(&mut columns[need]).into_iter().map(|piece| listable(&piece, plan.roles.guarded));
            Ok((plan.names[need].clone(), pieces.collect::<Result<_>>()?))
        };
        plan.kept.iter().map(own).collect::<Result<_>>().map(Self)
    }

    /// Their bytes in a typical row.
    pub fn row_bytes(&self) -> usize {
        self.0.iter().map(|(_, pieces)| plain_bytes(&pieces[0]) / pieces[0].len().max(1)).sum()
    }

    /// Their values in some input rows.
    pub fn columns(&self, groups: &Groups, rows: &[usize]) -> Result<Vec<(&str, ArrayRef)>> {
        let places: Vec<(usize, usize)> =
            rows.iter().filter(|_| !self.0.is_empty()).map(|&row| groups.piece_of(row)).collect();
        self.0.iter().map(|(name, pieces)| Ok((name.as_str(), listed(pieces, &places)?))).collect()
    }
}

/// A piece without a dictionary. If it is `guarded`, that is a copy, which its owner cannot change.
pub(super) fn listable(piece: &ArrayRef, guarded: bool) -> Result<ArrayRef> {
    let plain = arrow_cast::cast(piece, value_type(piece.data_type()))?;
    Ok(if guarded { arrow_select::concat::concat(&[&plain, &plain.slice(0, 0)])? } else { plain })
}

/// The values at some (piece, index) pairs.
pub(super) fn listed(pieces: &[ArrayRef], places: &[(usize, usize)]) -> Result<ArrayRef> {
    Ok(arrow_select::interleave::interleave(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>(), places)?)
}
