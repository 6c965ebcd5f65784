//! Labels as a time line, where their order decides a number.

use arrow_array::{
    Array, ArrayRef, Int64Array,
    cast::AsArray,
    types::{Float64Type, Int64Type},
};
use arrow_cast::cast;
use arrow_schema::DataType;
use rayon::prelude::*;

use super::{
    Collation, Digits, Labels, Quantity, Value,
    notation::{Notation, first_day},
    sortable, text,
};
use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
        text::quote,
    },
    data::input::{
        ColumnKind,
        cells::{Ambiguity, CellError},
        units_per_day, value_type,
    },
};

/// For each label, an integer that rises with time, or none if it is missing.
pub(crate) struct Timeline {
    pub instants: Vec<Option<i64>>,
    pub units: TimeUnits,
}

/// The units of the differences between instants, if they have any.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct TimeUnits {
    /// The instants in one second, if the labels are times.
    pub per_second: Option<f64>,
    /// The instants in one step, if the labels are discrete: whole numbers, periods or the levels of an ordered
    /// category.
    pub per_step: Option<i64>,
    /// What the labels stand for, unless they are levels that only have an order.
    pub quantity: Option<Quantity>,
}

impl TimeUnits {
    const STEPS: Self = Self { per_second: None, per_step: Some(1), quantity: None };

    /// The units of whole numbers that are read as YYYYMM, YYYYMMDD or plain.
    fn of(digits: Digits) -> Self {
        match digits {
            Digits::Plain => Self { quantity: Some(Quantity::Numbers), ..Self::STEPS },
            Digits::Months => Self { quantity: Some(Quantity::Months), ..Self::STEPS },
            Digits::Dates => Self { per_second: Some(1.0 / 86_400.0), per_step: None, quantity: Some(Quantity::Dates) },
        }
    }

    /// Whether the differences of instants mean anything.
    pub fn are_measured(self) -> bool {
        self.per_second.is_some() || self.per_step.is_some()
    }
}

/// The instant of each row of a column's pieces. If `measured` is set, the instants keep their true distances where the
/// labels have any.
pub(crate) fn instants(
    pieces: &[ArrayRef],
    mut collation: Collation,
    measured: bool,
) -> Result<(Vec<Int64Array>, TimeUnits)> {
    let data_type = value_type(pieces[0].data_type());
    let per_day = units_per_day(data_type);
    let is_own_instant =
        per_day.is_some() || data_type.is_floating() || (data_type.is_integer() && *data_type != DataType::UInt64);
    if is_own_instant && (collation.kind != ColumnKind::Ordered || (measured && per_day.is_some())) {
        let floats = pieces.iter().filter(|_| data_type.is_floating()).map(|piece| cast(piece, &DataType::Float64));
        let floats = floats.collect::<Result<Vec<_>, _>>()?;
        let is_whole = |value: f64| !value.is_finite() || (value.fract() == 0.0 && value.abs() < i64::MAX as f64);
        let are_whole = |piece: &ArrayRef| piece.as_primitive::<Float64Type>().iter().flatten().all(is_whole);
        let whole = measured && !spread(&floats).map(are_whole).contains(&false);
        let integers = |(at, piece): (usize, &ArrayRef)| {
            Ok(match floats.get(at) {
                Some(floats) => floats
                    .as_primitive::<Float64Type>()
                    .unary_opt(|value| value.is_finite().then(|| if whole { value as i64 } else { sortable(value) })),
                None => cast(piece, &DataType::Int64)?.as_primitive::<Int64Type>().clone(),
            })
        };
        let per_second = per_day.map(|units| units as f64 / 86_400.0);
        let instants = spread(pieces.iter().enumerate()).try_map(integers)?;
        if !whole || per_day.is_some() {
            return Ok((instants, TimeUnits { per_second, per_step: None, quantity: Quantity::of_type(data_type) }));
        }
        collation.digits = Digits::of(collation.digits, instants.iter().flatten().flatten().map(Some));
        return Ok(match collation.digits.unwrap_or(Digits::Plain) {
            Digits::Plain => (instants, TimeUnits::of(Digits::Plain)),
            digits => (spread(instants).map(|piece| piece.unary_opt(|own| digits.instant(own))), TimeUnits::of(digits)),
        });
    }
    let (labels, codes) = collation.code(pieces)?;
    let Timeline { instants, units } = labels.timeline(measured)?;
    Ok((spread(codes).map(|codes| codes.into_iter().map(|code| instants[code as usize]).collect()), units))
}

impl Labels {
    /// Refuses labels that are not numbers, times, periods or an ordered category.
    pub fn timeline(&self, measured: bool) -> Result<Timeline> {
        if self.collation.kind != ColumnKind::Ordered || !self.collation.is_declared() {
            return self.timeline_by_value(measured);
        }
        // A list of periods may have gaps. Other levels follow one another as they are listed.
        let is_true = |own: &Timeline| {
            own.units.per_second.is_some()
                || (own.units.per_step.is_some() && own.instants.iter().flatten().is_sorted_by(|a, b| a < b))
        };
        Ok(measured.then(|| self.timeline_by_value(true).ok()).flatten().filter(is_true).unwrap_or_else(|| Timeline {
            instants: (0..self.len()).map(|code| (!self.is_missing(code)).then_some(code as i64)).collect(),
            units: TimeUnits::STEPS,
        }))
    }

    fn timeline_by_value(&self, measured: bool) -> Result<Timeline> {
        let (data_type, codes) = (self.values.data_type(), || (0..self.len()).into_par_iter().with_min_len(1024));

        if !data_type.is_string() {
            if !(data_type.is_numeric() || data_type.is_null() || units_per_day(data_type).is_some()) {
                refuse!("it is of the type {data_type}, which gives no order in time");
            }
            let timeline = Timeline::of(codes().map(|code| self.value(code)).collect(), measured, Some);
            return Ok(timeline.standing_for(Quantity::of_type(data_type), self.collation.digits));
        }
        let read = |notation: Notation, code| text(&self.values, code).and_then(|cell| notation.read(cell));
        let under = |&notation: &Notation| {
            Timeline::of(
                codes().map(|code| read(notation, code).unwrap_or(Value::Missing)).collect(),
                measured,
                |whole| notation.step(whole),
            )
        };
        let cell = |code: usize| quote(text(&self.values, code).unwrap_or_default());
        let is_time = |notation: &&Notation| **notation != Notation::Truth;
        let mut notations = self.collation.notations.iter().filter(is_time);
        let Some(first) = notations.next() else {
            let unread = |&notation: &Notation| {
                (0..self.len()).find(|&code| text(&self.values, code).is_some() && read(notation, code).is_none())
            };
            // Report the first label that fails under the notation that parses the most labels.
            let odd = self.collation.allowed().iter().filter(is_time).filter_map(unread).max().unwrap_or_default();
            refuse!(
                "text such as {} gives no order in time; use numbers, dates, periods of one kind such as 2024-03 or 2024Q1, or an ordered category",
                cell(odd)
            );
        };
        self.collation.short_years.validate().map_err(crate::base::error::Error::Input)?;
        let mut timeline = under(first);
        let rival = notations.next().filter(|second| std::mem::discriminant(*second) == std::mem::discriminant(first));
        if let Some(second) = rival.filter(|second| under(second).instants != timeline.instants) {
            let code = (0..self.len()).find(|&code| read(*first, code) != read(*second, code)).unwrap_or_default();
            let unclear = |ambiguity: Ambiguity| {
                ambiguity.refusal(text(&self.values, code).unwrap_or_default(), CellError::Ambiguous)
            };
            match first {
                Notation::Date(_) => refuse!("{}", unclear(Ambiguity::DATE_ORDER)),
                Notation::Number(_) => refuse!("{}", unclear(Ambiguity::DECIMAL)),
                // 2011-12 may be a month or a season, and both put it in the same place.
                _ => {}
            }
        }
        timeline = timeline.standing_for(Some(first.quantity()), self.collation.digits);
        let mut present = (0..self.len()).filter(|&code| timeline.instants[code].is_some());
        let is_week = |code| text(&self.values, code).and_then(first_day).is_some();
        if present.next().is_some_and(is_week) && present.all(is_week) {
            timeline.units.per_step =
                timeline.units.per_second.map(|units| units as i64 * 7 * 86_400).or(timeline.units.per_step);
            timeline.units.quantity = Some(Quantity::Weeks);
        }
        Ok(timeline)
    }
}

impl Timeline {
    /// Sets the labels' quantity. Whole numbers become months or dates if all of them, and the `known` ones in other
    /// parts of the table, read as YYYYMM or YYYYMMDD.
    fn standing_for(mut self, quantity: Option<Quantity>, known: Option<Digits>) -> Self {
        self.units.quantity = quantity;
        if self.units == TimeUnits::of(Digits::Plain)
            && let Some(digits) = Digits::of(known, self.instants.iter().flatten().map(|&own| Some(own)))
        {
            self.instants.iter_mut().for_each(|own| *own = own.and_then(|number| digits.instant(number)));
            self.units = TimeUnits::of(digits);
        }
        self
    }

    /// `step` numbers the whole values so that neighbours differ by one.
    fn of(values: Vec<Value<'_>>, measured: bool, step: impl Fn(i64) -> Option<i64>) -> Self {
        let nanos = |value: &Value<'_>| if let Value::Time(nanos) = value { Some(*nanos) } else { None };
        if measured && values.iter().all(|value| nanos(value).is_some() || !value.is_finite()) {
            // 64 bits hold nanoseconds only from 1677 to 2262.
            let unit = if values.iter().filter_map(nanos).all(|nanos| i64::try_from(nanos).is_ok()) { 1 } else { 1000 };
            let instants = values.iter().map(|value| nanos(value).map(|nanos| (nanos / unit) as i64)).collect();
            return Self { instants, units: TimeUnits { per_second: Some(1e9 / unit as f64), ..TimeUnits::default() } };
        }
        let stepped =
            |value: &Value<'_>| if value.is_finite() { step(value.as_whole()?).map(Some) } else { Some(None) };
        if measured && let Some(instants) = values.iter().map(stepped).collect() {
            return Self { instants, units: TimeUnits::STEPS };
        }
        let mut order: Vec<usize> = (0..values.len()).filter(|&code| values[code].is_finite()).collect();
        order.par_sort_by_key(|&code| &values[code]);
        let mut instants = vec![None; values.len()];
        for (same, rank) in order.chunk_by(|&a, &b| values[a] == values[b]).zip(0..) {
            same.iter().for_each(|&code| instants[code] = Some(rank));
        }
        Self { instants, units: TimeUnits::default() }
    }
}
