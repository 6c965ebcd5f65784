//! Finds the earlier row that a lag stands for.

use rayon::prelude::*;

use super::{NEVER, Order};
use crate::{
    base::{
        error::{Result, refuse},
        parallel::split_mut,
    },
    data::{formula::Lag, groups::Groups, labels::TimeUnits},
};

/// A lag in the units of one order.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    Rows(i64),
    /// `None` if no two instants can lie so far apart.
    Instants(Option<i64>),
}

impl Reach {
    pub fn new(lag: Lag, TimeUnits { per_second, per_step, .. }: TimeUnits) -> Result<Self> {
        Ok(match (lag, per_step, per_second) {
            (Lag::Rows(rows), ..) => Self::Rows(rows.into()),
            (Lag::Steps(steps), Some(per_step), _) => Self::Instants(per_step.checked_mul(steps.into())),
            (Lag::Steps(steps), None, Some(_)) => refuse!(
                "dates and times have no step for a lag to count; write lag(x, \"{steps}d\") for a length of time, or lag(x, rows={steps}) for an earlier row however old"
            ),
            (Lag::Steps(steps), None, None) => refuse!(
                "a lag counts whole numbers or periods, with weeks as ISO numbers them, and these are not; write lag(x, rows={steps}) for an earlier row however old"
            ),
            (Lag::Seconds(seconds), _, Some(per_second)) => {
                let (units, whole) = (seconds * per_second, (seconds * per_second).round());
                let is_whole = (units - whole).abs() <= 4.0 * f64::EPSILON * units && whole < i64::MAX as f64;
                Self::Instants(is_whole.then_some(whole as i64))
            }
            (Lag::Seconds(_), _, None) => {
                refuse!(
                    "a lag in time needs dates or times to order by, and these are not; write lag(x, 1) or lag(x, rows=1)"
                )
            }
        })
    }

    /// For each of one group's rows, how many rows earlier the wanted one is, or zero if there is none.
    /// The instants that are not [`NEVER`] must rise.
    pub fn distances(self, instants: impl Iterator<Item = i64> + Clone) -> impl Iterator<Item = u32> {
        let places = instants.scan(0, move |count, instant| {
            *count += i64::from(instant != NEVER);
            Some((instant != NEVER).then_some(if let Self::Rows(_) = self { *count } else { instant }))
        });
        let length = match self {
            Self::Rows(rows) => Some(rows),
            Self::Instants(length) => length,
        };
        let mut earlier = places.clone().enumerate().filter_map(|(row, place)| Some((row, place?))).peekable();
        let mut find = move |place: Option<i64>| {
            let wanted = place?.checked_sub(length?)?;
            while earlier.next_if(|&(_, place)| place < wanted).is_some() {}
            earlier.peek().filter(|(_, place)| *place == wanted).map(|&(row, _)| row)
        };
        places.enumerate().map(move |(row, place)| find(place).map_or(0, |earlier| (row - earlier) as u32))
    }
}

impl Order {
    /// [`Reach::distances`] for all grouped rows.
    pub(super) fn distances(&self, lag: Lag, groups: &Groups) -> Result<Vec<u32>> {
        let mut distances = vec![0; groups.rows()];
        // A text column that is all missing has no known time unit, and has no lagged rows to find.
        if !self.is_of_times() && self.instants.iter().all(|&instant| instant == NEVER) {
            return Ok(distances);
        }
        let reach = Reach::new(lag, self.units)?;
        let chunks = split_mut(&mut distances, (0..groups.len()).map(|group| groups.rows_of(group).len()));
        chunks.into_par_iter().enumerate().for_each(|(group, out)| {
            let found = reach.distances(self.instants[groups.rows_of(group)].iter().copied());
            out.iter_mut().zip(found).for_each(|(out, distance)| *out = distance);
        });
        Ok(distances)
    }
}
