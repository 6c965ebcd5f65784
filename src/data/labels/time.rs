//! Labels as a time line, where their order decides a number.

use arrow_array::{
    Array, ArrayRef, Int64Array,
    cast::AsArray,
    types::{Float64Type, Int64Type},
};
use arrow_cast::cast;
use arrow_schema::DataType;
use rayon::prelude::*;

use super::{Collation, Labels, Value, notation::Notation, sortable, text};
use crate::{
    base::{
        error::{Result, refuse},
        text::quote,
    },
    data::input::{Kind, units_per_day, value_type},
};

/// For each label, an integer that rises with time, or none if it is missing.
pub(crate) struct Timeline {
    pub instants: Vec<Option<i64>>,
    /// Their units in a second, if lengths of time were asked for and the labels are times.
    pub per_second: Option<f64>,
}

/// The same for each row of a column's pieces. With `timed`, the integers measure time if they can.
pub(crate) fn instants(
    pieces: &[ArrayRef],
    collation: Collation,
    timed: bool,
) -> Result<(Vec<Int64Array>, Option<f64>)> {
    let data_type = value_type(pieces[0].data_type());
    let per_day = units_per_day(data_type);
    let is_own_instant =
        per_day.is_some() || data_type.is_floating() || (data_type.is_integer() && *data_type != DataType::UInt64);
    if is_own_instant && (timed || collation.kind != Kind::Ordered) {
        let integers = |piece: &ArrayRef| {
            Ok(match data_type.is_floating() {
                true => cast(piece, &DataType::Float64)?
                    .as_primitive::<Float64Type>()
                    .unary_opt(|value| value.is_finite().then(|| sortable(value))),
                false => cast(piece, &DataType::Int64)?.as_primitive::<Int64Type>().clone(),
            })
        };
        return Ok((
            pieces.par_iter().map(integers).collect::<Result<_>>()?,
            per_day.map(|units| units as f64 / 86_400.0),
        ));
    }
    let (labels, codes) = collation.code(pieces)?;
    let Timeline { instants, per_second } = labels.timeline(timed)?;
    Ok((
        codes.into_par_iter().map(|codes| codes.into_iter().map(|code| instants[code as usize]).collect()).collect(),
        per_second,
    ))
}

impl Labels {
    /// Refuses labels that are not numbers, times, periods or an ordered category.
    pub fn timeline(&self, timed: bool) -> Result<Timeline> {
        let (data_type, codes) = (self.values.data_type(), || (0..self.len()).into_par_iter().with_min_len(1024));
        if self.collation.kind == Kind::Ordered && self.collation.is_declared() && !timed {
            let instants = codes().map(|code| (!self.is_missing(code)).then_some(code as i64)).collect();
            return Ok(Timeline { instants, per_second: None });
        }
        if !data_type.is_string() {
            if !(data_type.is_numeric() || data_type.is_null() || units_per_day(data_type).is_some()) {
                refuse!("it is of the type {data_type}, which gives no order in time");
            }
            return Ok(Timeline::of(codes().map(|code| self.value(code)).collect(), timed));
        }
        let read = |notation: Notation, code| text(&self.values, code).and_then(|cell| notation.read(cell));
        let under = |&notation: &Notation| {
            Timeline::of(codes().map(|code| read(notation, code).unwrap_or(Value::Missing)).collect(), timed)
        };
        let cell = |code: usize| quote(text(&self.values, code).unwrap_or_default());
        let is_time = |notation: &&Notation| **notation != Notation::Truth;
        let mut notations = self.collation.notations.iter().filter(is_time);
        let Some(first) = notations.next() else {
            let unread = |&notation: &Notation| {
                (0..self.len()).find(|&code| text(&self.values, code).is_some() && read(notation, code).is_none())
            };
            // The way of reading that goes furthest shows the odd one out.
            let odd = self.collation.allowed().iter().filter(is_time).filter_map(unread).max().unwrap_or_default();
            refuse!(
                "text such as {} gives no order in time; use numbers, dates, periods of one kind such as 2024-03 or 2024Q1, or an ordered category",
                cell(odd)
            );
        };
        self.collation.short_years.verdict().map_err(crate::base::error::Error::Input)?;
        let timeline = under(first);
        let rival = notations.next().filter(|second| std::mem::discriminant(*second) == std::mem::discriminant(first));
        if let Some(second) = rival.filter(|second| under(second).instants != timeline.instants) {
            let cell =
                cell((0..self.len()).find(|&code| read(*first, code) != read(*second, code)).unwrap_or_default());
            match first {
                Notation::Date(_) => refuse!(
                    "it is not clear whether {cell} has the day or the month first; use --dates dmy or --dates mdy"
                ),
                Notation::Number(_) => refuse!(
                    "it is not clear whether {cell} has a decimal mark or a thousands separator; use --decimal point or --decimal comma"
                ),
                // 2011-12 may be a month or a season, and both put it in the same place.
                _ => {}
            }
        }
        Ok(timeline)
    }
}

impl Timeline {
    fn of(values: Vec<Value<'_>>, timed: bool) -> Self {
        let nanos = |value: &Value<'_>| if let Value::Time(nanos) = value { Some(*nanos) } else { None };
        if timed && values.iter().all(|value| nanos(value).is_some() || !value.is_finite()) {
            // 64 bits hold nanoseconds only from 1677 to 2262.
            let unit = if values.iter().filter_map(nanos).all(|nanos| i64::try_from(nanos).is_ok()) { 1 } else { 1000 };
            let instants = values.iter().map(|value| nanos(value).map(|nanos| (nanos / unit) as i64)).collect();
            return Self { instants, per_second: Some(1e9 / unit as f64) };
        }
        let mut order: Vec<usize> = (0..values.len()).filter(|&code| values[code].is_finite()).collect();
        order.par_sort_by_key(|&code| &values[code]);
        let mut instants = vec![None; values.len()];
        for (same, rank) in order.chunk_by(|&a, &b| values[a] == values[b]).zip(0..) {
            same.iter().for_each(|&code| instants[code] = Some(rank));
        }
        Self { instants, per_second: None }
    }
}
