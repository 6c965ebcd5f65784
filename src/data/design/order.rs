//! The time order inside each group.

use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef, Int64Array,
    cast::AsArray,
    types::{Float64Type, Int64Type},
};
use arrow_cast::cast;
use arrow_schema::DataType;
use rayon::prelude::*;

use super::numbers::{gather, units_per_day};
use crate::{
    base::{
        error::{Result, refuse},
        text::quote,
    },
    data::{
        groups::{Coded, Groups, sortable},
        input::{DateOrder, PIECE_ROWS, text::cells, value_type},
        labels::display,
    },
};

/// The instant of a row whose order is missing. Such rows come last in their group.
pub(crate) const NEVER: i64 = i64::MAX;

pub(crate) struct Order {
    /// For each grouped row, an integer that rises with time.
    pub instants: Vec<i64>,
    /// Their units in a second, if they are times.
    pub per_second: Option<f64>,
    /// The column as typed, in pieces.
    typed: Vec<ArrayRef>,
}

impl Order {
    /// Sorts each group's rows by `values`. Also returns those as integers, null where missing.
    pub fn new(
        values: &[ArrayRef],
        typed: Vec<ArrayRef>,
        groups: &mut Groups,
        dates: Option<DateOrder>,
    ) -> Result<(Self, Vec<ArrayRef>)> {
        let data_type = value_type(values[0].data_type());
        let (pieces, per_day) = match data_type.is_string() {
            true => from_text(values, dates)?,
            false => (values.par_iter().map(integers).collect::<Result<_>>()?, units_per_day(data_type)),
        };
        let filled = |piece: &Int64Array| match piece.null_count() {
            0 => piece.values().clone(),
            _ => piece.iter().map(|instant| instant.unwrap_or(NEVER)).collect(),
        };
        let filled = groups.arranged(pieces.par_iter().map(filled).collect());
        let mut instants = vec![0; groups.rows()];
        instants.par_chunks_mut(PIECE_ROWS).enumerate().for_each(|(index, out)| {
            gather(&filled, groups, index * PIECE_ROWS..index * PIECE_ROWS + out.len(), out, |instant| instant);
        });
        if !(0..groups.len()).into_par_iter().all(|group| instants[groups.rows_of(group)].is_sorted()) {
            groups.sort_rows(&mut instants);
        }
        let typed = typed.iter().map(|piece| cast(piece, value_type(piece.data_type()))).collect::<Result<_, _>>()?;
        let order = Self { instants, per_second: per_day.map(|units| units as f64 / 86_400.0), typed };
        Ok((order, pieces.into_iter().map(|piece| Arc::new(piece) as ArrayRef).collect()))
    }

    /// The column's values as typed, in some grouped rows.
    pub fn typed(&self, groups: &Groups, rows: impl Iterator<Item = usize>) -> Result<ArrayRef> {
        let places: Vec<(usize, usize)> = groups.places(rows).collect();
        Ok(arrow_select::interleave::interleave(&self.typed.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &places)?)
    }

    /// Refuses two rows of a group at the same instant, where `what` would depend on which comes first.
    pub fn refuse_ties(&self, groups: &Groups, what: &str) -> Result<()> {
        let tie = |group: usize| {
            let rows = groups.rows_of(group);
            let at = self.instants[rows.clone()].windows(2).position(|pair| pair[0] == pair[1] && pair[0] != NEVER)?;
            Some((group, rows.start + at))
        };
        let Some((group, row)) = (0..groups.len()).into_par_iter().find_map_first(tie) else { return Ok(()) };
        let value = quote(display(&self.typed(groups, [row].into_iter())?)?.value(0));
        refuse!(
            "two rows{} have the value {value}, and {what} would depend on their order in the file",
            groups.describe(group)?
        )
    }
}

fn integers(piece: &ArrayRef) -> Result<Int64Array> {
    let data_type = value_type(piece.data_type());
    if units_per_day(data_type).is_some() || (data_type.is_integer() && *data_type != DataType::UInt64) {
        return Ok(cast(piece, &DataType::Int64)?.as_primitive::<Int64Type>().clone());
    }
    if !data_type.is_numeric() && !data_type.is_null() {
        refuse!("it is of the type {data_type}, which gives no order");
    }
    Ok(cast(piece, &DataType::Float64)?
        .as_primitive::<Float64Type>()
        .unary_opt(|value| value.is_finite().then(|| sortable(value))))
}

/// Text gives an order if it is all dates, all numbers, or all like `2024-03` or `2024Q1`.
fn from_text(pieces: &[ArrayRef], dates: Option<DateOrder>) -> Result<(Vec<Int64Array>, Option<i64>)> {
    let Coded { levels, codes } = Coded::new(pieces)?;
    let levels = display(&levels)?;
    let levels: Vec<&str> = levels.iter().flatten().map(str::trim).collect();
    let present = || levels.iter().copied().filter(|level| !cells::is_missing(level.as_bytes()));
    let date_order = dates.map(|order| order as usize).or_else(|| cells::settle(present().map(cells::instant)));
    let length = present().next().map_or(0, str::len);
    let read_all = |read: &dyn Fn(usize, &str) -> Option<i64>| {
        let instant = |(rank, level): (usize, &&str)| {
            if cells::is_missing(level.as_bytes()) { Some(None) } else { read(rank, level).map(Some) }
        };
        levels.iter().enumerate().map(instant).collect::<Option<Vec<Option<i64>>>>()
    };
    let date = |_, level: &str| cells::instant(level).value(date_order).ok();
    let number = |_, level: &str| level.parse().ok().map(sortable);
    let period = |rank, level: &str| {
        (level.len() == length && level.bytes().take_while(u8::is_ascii_digit).count() == 4).then_some(rank as i64)
    };
    let dates = read_all(&date).map(|instants| (instants, Some(86_400_000_000)));
    let Some((instants, per_day)) = dates.or_else(|| Some((read_all(&number).or_else(|| read_all(&period))?, None)))
    else {
        let odd = present().find(|level| date(0, level).is_none()).unwrap_or_default();
        refuse!(
            "text such as {} gives no order; use numbers or dates, and --dates if the day could be the month",
            quote(odd)
        );
    };
    let look_up =
        |codes: Vec<u32>| codes.into_iter().map(|code| instants.get(code as usize).copied().flatten()).collect();
    Ok((codes.into_par_iter().map(look_up).collect(), per_day))
}
